// A finished capture. Each replay puts it on the tape as one node. All of this needs the GIL.
#pragma once

#include "capture/capture.h"

namespace torchtpu {

// native/protocol.py describes the methods.
class Replay {
 public:
  // A tensor that requires gradients, and the gradient that it had when the capture began.
  using Leaf = std::pair<at::Tensor, std::optional<at::Tensor>>;

  // Ends this thread's capture.
  Replay(std::vector<at::Tensor> given, std::vector<at::Tensor> results, const std::vector<Leaf>& leaves);

  void watch(const std::vector<at::Tensor>& tensors, std::vector<at::Tensor> written, std::vector<size_t> written_given);
  void let_go();
  bool fits(const std::vector<at::Tensor>& given) const;
  std::vector<at::Tensor> append(const std::vector<at::Tensor>& given, const std::vector<std::pair<size_t, double>>& numbers,
                                 bool is_first, const PyRef& undo);

  bool writes(const at::Tensor& tensor) const;
  const std::set<size_t>& written_mirrors() const { return written_mirrors_; }
  py::object fingerprint() const;
  py::object segment() const;
  bool has_refused() const { return has_refused_; }

 private:
  // A storage that the step uses: the same in each replay, that of a given tensor, or a new one.
  struct Binding {
    enum class Kind { Fixed, Given, Fresh };

    Kind kind = Kind::Fixed;
    size_t nbytes = 0;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage{c10::intrusive_ptr<c10::StorageImpl>()};
    c10::Storage held;
    bool is_older = false, is_written = false;
  };
  // A given tensor or a result, as a view of one of the bindings.
  struct Placement {
    Placement(const at::Tensor& tensor, size_t binding);
    bool describes(const at::Tensor& tensor) const;

    size_t binding;
    caffe2::TypeMeta dtype;
    at::DimVector sizes, strides;
    int64_t offset;
    bool is_conj, is_neg;
  };
  // A tensor that the step may have used, as it was then.
  struct Watched {
    explicit Watched(const at::Tensor& tensor);
    bool is_unchanged() const;

    at::Tensor tensor;
    Placement placement;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    bool requires_grad;
    uint64_t hooks;
  };

  // A leaf's old gradient is one more given tensor, and its new one is one more result.
  struct Gradient {
    enum class Fate { Kept, Replaced, Dropped };

    at::Tensor leaf;
    bool was_defined;
    Fate fate;
  };

  size_t bind(const c10::Storage& storage);
  void plan(Capture& capture);
  std::vector<c10::Storage> storages_for(const std::vector<at::Tensor>& given) const;
  void set_gradients(std::vector<at::Tensor>& results) const;
  Scalars next_scalars(const std::vector<std::pair<size_t, double>>& numbers, bool is_first);

  std::vector<Binding> bindings_;
  std::unordered_map<const c10::StorageImpl*, size_t> numbering_;
  std::vector<Placement> given_, results_;
  std::vector<Watched> watched_;
  std::vector<at::Tensor> versioned_;
  std::vector<size_t> versioned_given_;
  std::vector<Gradient> gradients_;
  // Those that get a new gradient, which a failed check takes away again.
  std::shared_ptr<std::vector<WeakTensor>> replaced_leaves_ = std::make_shared<std::vector<WeakTensor>>();
  // Its tensors are the bindings.
  std::shared_ptr<const Plan> plan_;
  std::vector<BufferType> input_types_;
  Operations operations_;
  bool has_refused_;
  std::set<size_t> written_mirrors_;
};

}  // namespace torchtpu
