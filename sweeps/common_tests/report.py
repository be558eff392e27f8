"""Counts the tests that pass on `tpu`, of those that do not fail on the CPU."""

from xml.etree import ElementTree


def verdicts(path):
    """For each test that was not skipped, whether it passed."""
    return {
        f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}": not any(
            child.tag in ("failure", "error") for child in case
        )
        for case in ElementTree.parse(path).iter("testcase")
        if case.find("skipped") is None
    }


def pass_rate(folder):
    on_cpu, on_tpu = verdicts(folder / "cpu.xml"), verdicts(folder / "tpu.xml")
    counted = {name: passed for name, passed in on_tpu.items() if on_cpu.get(name, True)}
    failed = [f"Fails: {name}" for name, passed in sorted(counted.items()) if not passed]
    missed = [f"Not run on tpu: {n}" for n in sorted(on_cpu.keys() - on_tpu.keys()) if on_cpu[n]]
    return "\n".join([*failed, *missed, f"{len(counted) - len(failed)} of {len(counted)} pass."])
