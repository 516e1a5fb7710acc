// Launches one specialisation of a kernel of the persistent backend, whose source the command line includes first.
#include <stdexcept>
#include <string>

template <class Arguments>
static void run_kernel(void (*kernel)(Arguments), const char* bytes, size_t size, const int* grid) {
  if (size != sizeof(Arguments)) throw std::runtime_error("the packed arguments differ in size from the struct");
  Arguments arguments;
  std::memcpy(&arguments, bytes, size);
  lobcod::run_grid(grid[0], grid[1], grid[2], [&] { kernel(arguments); }, grid[3]);
}

// The grid is the blocks, the threads, the bytes of shared memory, and whether the launch is cooperative.
extern "C" const char* launch(const char* bytes, size_t size, const int* grid) {
  static std::string message;
  try {
    run_kernel(lobcod::KERNEL_NAME, bytes, size, grid);
    return "";
  } catch (const std::runtime_error& error) {
    return (message = error.what()).c_str();
  }
}
