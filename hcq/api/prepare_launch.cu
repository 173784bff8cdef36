// Copies a launch's descriptor and arguments, and writes a grid into the copy. hcq/hal/indirect.py makes the table.
struct Place { unsigned offset, nbytes, axis, multiplier, divisor; };
struct Table {
  unsigned nwords, nplaces, most[3], multiple[3];
  Place places[16];
};

extern "C" __global__ void prepare_launch(unsigned *dest, const unsigned *source, const unsigned *grid,
                                          const Table *table, unsigned *refused) {
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < table->nwords; i += blockDim.x) dest[i] = source[i];
  __syncthreads();
  if (threadIdx.x >= table->nplaces) return;
  bool is_empty = false, fits = true;
#pragma unroll 1
  for (int axis = 0; axis < 3; axis++) {
    is_empty |= !grid[axis];
    fits &= grid[axis] <= table->most[axis] && grid[axis] % table->multiple[axis] == 0;
  }
  if (!fits && !is_empty && threadIdx.x < 3) refused[threadIdx.x] = grid[threadIdx.x];
  Place place = table->places[threadIdx.x];
  unsigned value = fits && !is_empty ? grid[place.axis] * place.multiplier / place.divisor : 0;
  if (place.nbytes == 2) ((unsigned short *)dest)[place.offset / 2] = value;
  else dest[place.offset / 4] = value;
}
