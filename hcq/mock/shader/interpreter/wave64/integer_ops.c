#define LANES 64
#include "../integer_ops.c"
