// Under NVRTC, NVIDIA's helpers would define uint64_t again, as another type.
#pragma once

#include <cuda_awbarrier_primitives.h>

#undef __CUDACC_RTC__
#include <cuda_pipeline_helpers.h>
#define __CUDACC_RTC__ 1
#include_next <cuda_pipeline_primitives.h>
