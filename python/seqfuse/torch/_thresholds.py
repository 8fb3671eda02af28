"""Every size at which we choose between two ways for speed alone, each with its reason."""

# Where stock and seqfuse take about as long.
BREAK_EVEN: dict[str, float] = {
    # In multiply-adds of a product with a square matrix. Above it, the reference code is slower.
    "float64": 1 << 12,
    # In elements, and for "linear" in multiply-adds. Below them, a layer that trains does not win
    # back the 10 microseconds that autograd spends on a function written in Python.
    "embedding": 1 << 18,
    "layer_norm": 1 << 17,
    "linear": 1 << 16,
    # oneDNN's direct convolution is at the machine's limit too, so ours gains only on a weight of
    # so many elements, which oneDNN reorders in every call, and in a call of so many multiply-adds.
    "conv1d weight": 1 << 17,
    "conv1d": 1 << 21,
}

# A linear layer with so few outputs leaves most lanes of our vectors idle.
FEW_OUTPUTS = 2
# With a weight of so few elements, our fixed cost for each row is most of the time. That shows
# beyond a few rows.
SMALL_WEIGHT = 128
FEW_ROWS = 128
# In elements. Stock's product of a matrix and a vector starts sooner than ours.
SMALL_WEIGHT_FOR_ONE_ROW = 1 << 17
# In multiply-adds. Where the CPU has bfloat16 instructions, stock's product of that dtype is
# oneDNN's, which takes longer than ours to start and then is quicker.
LEAST_FOR_ONEDNN = 1 << 21

# Gathering patches copies runs of a kernel's width. With shorter runs than this, stock's direct
# convolution is quicker, but for an input so small that its set-up takes most of its time.
LEAST_PATCH_WIDTH = 8
SMALL_PATCHED_INPUT = 1 << 13

# The outputs from which our convolution of one channel is the quicker.
LEAST_FROM_ONE_CHANNEL = 128

# Stock draws a dropout mask on one thread, at 5 ns for each element. Below these sizes, our fixed
# cost for a call or for a row undoes the gain.
LEAST_DROPPED = 1 << 13
LEAST_DROPPED_WIDTH = 16

# For so few lone queries, our attention does not win back the time that interception takes.
FEW_QUERIES = 16
# For one query, in multiply-adds of the scores. Stock's kernel is at most 15% slower than ours
# there, so below this it is quicker than the 25 microseconds that intercepting "sdpa" takes.
LEAST_DECODING = 1 << 21

# Estimates of the padding, in tokens and as a share, that repays gathering the real tokens' keys.
LEAST_PADDING = 64
LEAST_PADDING_SHARE = 1 / 8
# With fewer tokens, a layer's time goes to reading its weights, however few rows it computes.
LEAST_FOR_FIRST_ROWS = 32

# Packing and unpacking cost about as much as packed weights save in this many short calls.
CALLS_BEFORE_PACKING = 4
# Recording takes far longer than a short call. So it is tried ever more rarely, down to this.
MOST_CALLS_BETWEEN_RECORDINGS = 512
