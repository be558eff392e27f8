#include "launch/chain.h"

#include "record/tape.h"

namespace torchtpu {

Chain::Chain(py::list links, py::list constants, std::vector<size_t> results)
    : constants_(hold(std::move(constants))), results_(std::move(results)) {
  for (py::handle link : links) {
    links_.push_back({hold(link.attr("execute")), hold(link.attr("handlers")), field<std::vector<size_t>>(link, "inputs"),
                      field<std::vector<size_t>>(link, "finished")});
  }
}

Chain::Results Chain::execute(py::list arguments) const {
  static const py::handle consume = py::str("consume_with_handlers").release();
  std::vector<py::object> registers;
  const auto store = [&](py::handle buffers) {
    for (py::handle buffer : buffers) registers.push_back(py::reinterpret_borrow<py::object>(buffer));
  };
  const auto load = [&](const std::vector<size_t>& numbers) {
    py::list buffers;
    for (size_t number : numbers) buffers.append(registers.at(number));
    return buffers;
  };
  store(arguments), store(handle(constants_));
  for (const Link& link : links_) {
    store(handle(link.execute)(load(link.inputs)).attr(consume)(handle(link.handlers)));
    for (size_t number : link.finished) registers.at(number) = py::none();
  }
  counters.launches += links_.size() - 1;  // The launcher counts one.
  return {load(results_)};
}

}  // namespace torchtpu
