"""Every entry that the sweep treats specially, with the reason."""

import re

_HALVES = "bfloat16|float16"
_AS_ON_CUDA = "saved statistics are float32, and are kept in eval mode, as on CUDA"
_NO_COMPLEX32 = "XLA has no complex32"
ROUNDING = "a few elements differ by float32 rounding"
_AT_POLES = "the CPU gives a finite value at some poles"
_BESSEL = "it differs from the CPU in the seventh digit"
_NO_MEAN = "beside an Inf the CPU's running mean is NaN, and the device's is Inf"
_AT_INFINITY = "at infinity the CPU gives NaN, and the device the limit"
_POWER_OVERFLOWS = "the CPU refuses a power that overflows the dtype, in some positions"

# (entry, regex for checks, reason). They disagree with the CPU, and count as failures.
KNOWN_FAILURES = (
    ("_batch_norm_with_update", _HALVES, _AS_ON_CUDA),
    ("_foreach_pow", "bool", "bool ** True is int64 by the meta kernel, and bool on the CPU"),
    ("_native_batch_norm_legit", "b?float\\d+|out|non-contiguous|large .*", _AS_ON_CUDA),
    ("addbmm", "in-place", "the CPU resizes a self that is too small, where the device raises"),
    ("cdist", "channels-last|strided", "for an empty batch, PyTorch traces another shape"),
    ("chalf", "(?!.*scalars).*", _NO_COMPLEX32),
    ("complex", "float16", _NO_COMPLEX32),
    (
        "cumprod",
        "large inf",
        "whether a product has fallen to 0 before an Inf depends on its order",
    ),
    ("grid_sampler_3d", "gradient", ROUNDING),
    ("logcumsumexp", "gradient", ROUNDING),
    ("logspace", "int8 scalars", _POWER_OVERFLOWS),
    ("logspace.tensor_overload", "int8 scalars", _POWER_OVERFLOWS),
    ("matrix_exp", "float16", "the CPU returns NaNs for ordinary matrices of this dtype"),
    ("matrix_exp", "large inf", ROUNDING),
    ("mode", "large nan", "the CPU takes a NaN for the smallest value in some positions"),
    ("native_batch_norm", "b?float\\d+|out|non-contiguous|large .*", _AS_ON_CUDA),
    ("native_layer_norm", _HALVES, _AS_ON_CUDA),
    ("native_layer_norm", "large inf", _NO_MEAN),
    ("nn.functional.ctc_loss", "large inf", "a log-probability of +Inf gives -Inf, and not NaN"),
    ("polygamma.polygamma_n_1", "bfloat16", _AT_POLES),
    ("polygamma.polygamma_n_4", "bfloat16", _AT_POLES),
    ("special.bessel_j0", "float64", _BESSEL),
    ("special.bessel_y1", "float64", _BESSEL),
    *((name, "large inf", _NO_MEAN) for name in ("std_mean", "std_mean.unbiased")),
    *((name, "large inf", _NO_MEAN) for name in ("var_mean", "var_mean.unbiased")),
    *((f"polygamma.polygamma_n_{n}", "large inf", _AT_INFINITY) for n in range(5)),
    ("special.polygamma.special_polygamma_n_0", "large inf", _AT_INFINITY),
    ("special.zeta", "large inf", _AT_INFINITY),
)

# Their results are uninitialized memory, so only shapes and dtypes are compared.
UNINITIALIZED = (
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
)

# Entries that the sweep of large tensors leaves out: {regex for entries: reason}.
NOT_STRETCHED = {
    r"linalg\.(?!vector_norm|vecdot|cross|diagonal|multi_dot).*|.*svd.*|pca_lowrank|pinverse|qr"
    r"|geqrf|ormqr|lu.*|cholesky.*|triangular_solve|norm\.nuc": "LAPACK leaves a NaN's effect open",
    r"diag|diag_embed|diagflat|combinations|kron|cartesian_prod|meshgrid.*|outer|cov|corrcoef"
    r"|block_diag|nn\.functional\.pdist": "the result grows with the square of the input",
    r"fft\..*|i?stft": "which elements are NaN and which Inf depends on the algorithm",
    r"byte|char|short|int|long|special\..*polynomial.*": "a NaN or an Inf becomes an integer",
    r"unique": "the CPU's order of rows with a NaN is arbitrary",
}

# Entries in which a float is part of the program: {regex for entries: reason}.
COMPILED_FOR_EACH_VALUE = {
    r".*(interpolate|upsample).*": "the scale decides which elements are read",
    r"cdist|renorm|nn\.functional\.(pdist|pairwise_distance)": "p chooses the formula",
}

# Their numbers become tensors, or must suit a tensor's contents, so the device checks them.
NUMBERS_MEET_TENSORS = ("__getitem__", "nn.functional.ctc_loss", "nn.functional.nll_loss")
NUMBERS_MEET_TENSORS += ("unravel_index",)

# Positional arguments that PyTorch wants on the CPU for every device.
STAYS_ON_CPU = {"tensor_split": (1,)}


def _factored(left, values, right):
    """The values, the matrix they factor, and what must be identities, with every shape kept."""
    count = values.shape[-1]
    product = left[..., :count] * values[..., None, :] @ right[..., :count].mH
    return values, product, left.mH @ left, right.mH @ right


def _eigh(results, args, kwargs):
    values, vectors = results
    return _factored(vectors, values, vectors)


def _linalg_svd(results, args, kwargs):
    return _factored(results[0], results[1], results[2].mH)


def _svd(results, args, kwargs):
    return _factored(*results)


def _selected(dim_position):
    """The values, and the elements that the indices point at."""

    def canonical_form(results, args, kwargs):
        x, (values, indices) = args[0], results
        dim = args[dim_position] if len(args) > dim_position else kwargs.get("dim", -1)
        return values, x.gather(
            dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
        )

    return canonical_form


_ANY_TIE = "any of several equal elements may be the one that is indexed"
_UP_TO_PHASE = "each vector is defined up to its sign, and those of equal values up to a rotation"

# Results that mathematics does not make unique: {entry: (function that makes them so, reason)}.
# The function gets the results, the positional arguments and the keyword arguments.
NOT_UNIQUE = {
    "kthvalue": (_selected(2), _ANY_TIE),
    "mode": (_selected(1), _ANY_TIE),
    "topk": (_selected(2), _ANY_TIE),
    "linalg.eigh": (_eigh, _UP_TO_PHASE),
    "linalg.svd": (_linalg_svd, _UP_TO_PHASE),
    "svd": (_svd, _UP_TO_PHASE),
}


def known_failure(entry, check):
    """The reason for it, or None."""
    known = (
        why for name, checks, why in KNOWN_FAILURES if name == entry and re.fullmatch(checks, check)
    )
    return next(known, None)


def canonical(name, results, args, kwargs):
    return NOT_UNIQUE[name][0](results, args, kwargs) if name in NOT_UNIQUE else results


def is_sparse_or_cuda_only(entry):
    return "sparse" in entry or entry.startswith("jiterator")
