// Under NVRTC, NVIDIA's helpers would define uint64_t again, as another type.
#pragma once

#undef __CUDACC_RTC__
#include <cuda_awbarrier_helpers.h>
#define __CUDACC_RTC__ 1
#include_next <cuda_awbarrier_primitives.h>
