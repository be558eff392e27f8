"""FlexAttention. Dynamo turns its score and mask functions into graphs, even in eager code."""
