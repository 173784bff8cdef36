// What nvcc has in scope before any #include, and NVRTC has not.
#pragma once

#include <hcq_libc.h>
#include <hcq_cmath.h>
