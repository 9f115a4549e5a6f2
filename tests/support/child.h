// Real peers in real processes. A child is this test program started again, because neither CUDA
// nor the library's threads survive a fork.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

namespace weightwire::test {

using Arguments = std::vector<std::string>;

/// Registers, at namespace scope, what a child can do. It talks over stdin and stdout.
struct ChildRole {
  ChildRole(const std::string& name, std::function<void(const Arguments&)> body);
};

/// Killed and reaped when it is destroyed.
class Child {
 public:
  Child(const std::string& role, const Arguments& arguments);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  /// Empty once the child has closed its stdout.
  std::string read_line();
  std::string ask(const std::string& line);
  void signal(int number) const;

 private:
  pid_t pid_ = 0;
  int socket_ = -1;
};

}  // namespace weightwire::test
