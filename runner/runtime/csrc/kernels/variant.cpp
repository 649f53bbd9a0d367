// Compiled once for each instruction set, with VARIANT set to its name.
#include "attention.h"
#include "elementwise.h"
#include "matmul.h"

#define SPELL(name) #name
#define NAME_OF(name) SPELL(name)

namespace llama_main::variants {

extern const Kernels VARIANT;
const Kernels VARIANT = {
    NAME_OF(VARIANT), W,        elementwise, dot,         sum,         rms_norm,   rotate,
    quantize,         sum_rows, multiply,    attend_tile, attend_span, join_spans,
};

}  // namespace llama_main::variants
