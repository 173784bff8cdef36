#pragma once

#include <cuda_awbarrier_primitives.h>  // hcq's, before NVIDIA's finds the one beside it
#include_next <cuda_awbarrier.h>
