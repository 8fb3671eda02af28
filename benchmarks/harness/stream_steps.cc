// Prints the nanoseconds that a stream's call takes, for each block length that follows the file.
#include <seqfuse/models.h>

#include <chrono>
#include <cmath>
#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  using Clock = std::chrono::steady_clock;
  constexpr int kCalls = 200, kRounds = 51;
  const seqfuse::RecurrentModel model(argv[1]);
  seqfuse::RecurrentStream stream(model, 256);
  for (int i = 2; i < argc; ++i) {
    const int64_t steps = std::stoll(argv[i]);
    std::vector<float> x(steps * model.sizes().input_size), y(steps * model.sizes().output_size());
    for (size_t j = 0; j < x.size(); ++j) x[j] = std::sin(float(j));
    std::vector<double> times;
    for (int round = 0; round < kRounds; ++round) {
      const Clock::time_point start = Clock::now();
      for (int call = 0; call < kCalls; ++call) stream(x, y);
      times.push_back(std::chrono::duration<double, std::nano>(Clock::now() - start).count());
    }
    std::ranges::sort(times);
    std::cout << times[kRounds / 2] / kCalls << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
