/* The interpreter again, for waves of 64 lanes. The count is a constant so that loops over lanes are vectorized. */
#define LANES 64
#include "../access.c"
#include "../barrier_ops.c"
#include "../clusters.c"
#include "../control_ops.c"
#include "../dispatch.c"
#include "../flags.c"
#include "../footprint.c"
#include "../order.c"
#include "../pages.c"
#include "../program.c"
#include "../sanitizer.c"
#include "../shadow.c"
