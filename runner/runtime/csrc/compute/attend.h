#pragma once

#include "kernels/kernels.h"

namespace llama_main {

// Runs attention on every thread, and works out `visible` itself. With a mask, that decides among the first `keys`.
// Without, a token sees all of them, or when causal those up to its own place among the last a.tokens.
void attend(Attention a, int keys, bool causal);

}  // namespace llama_main
