#define LANES 64
#include "../float_ops.c"
