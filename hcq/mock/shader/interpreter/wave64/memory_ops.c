#define LANES 64
#include "../memory_ops.c"
