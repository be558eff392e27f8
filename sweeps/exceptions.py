"""Every entry that the sweep treats specially, with the reason."""

# Entries that disagree with the CPU: {(entry, check): reason}. They count as failures.
KNOWN_FAILURES = {}

# Their results are uninitialized memory, so only shapes and dtypes are compared.
UNINITIALIZED = (
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
)

# Positional arguments that PyTorch wants on the CPU for every device.
STAYS_ON_CPU = {"tensor_split": (1,)}

# Results that mathematics does not make unique: {entry: (function that makes them so, reason)}.
# The function gets the results, the positional arguments and the keyword arguments.
NOT_UNIQUE = {}


def canonical(name, results, args, kwargs):
    return NOT_UNIQUE[name][0](results, args, kwargs) if name in NOT_UNIQUE else results


def is_sparse_or_cuda_only(entry):
    return "sparse" in entry or entry.startswith("jiterator")
