"""Changing shapes. Buffers are padded, so that one program serves every size up to a bound.

The policy says when to pad and how far: `policy`, `places`, `history`, `symbols` and
`buckets`. Planning applies it to one call: `padded_plans`, `choosing` and `repadding`, and with
`calls` and `formulas` to a whole bucket. The layouts are what the programs do about it: `recipe`,
`windows` and `layouts`.
"""
