// Asks for memory on a GPU, and prints why there is none.
#include <seqfuse/seqfuse.h>

#include <cstdio>

int main() {
  try {
    const seqfuse::Array array(seqfuse::DType::kFloat32, {1}, {seqfuse::DeviceType::kCuda});
  } catch (const seqfuse::Error& error) {
    std::puts(error.what());
  }
}
