extern "C" __global__ void count_down(unsigned *left, unsigned *rounds, const unsigned *before) {
  *left -= 1;
  *rounds = *before + 1;
}
