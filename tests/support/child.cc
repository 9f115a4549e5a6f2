#include "support/child.h"

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <map>

namespace weightwire::test {
namespace {

constexpr std::string_view kFlag = "--child";

std::map<std::string, std::function<void(const Arguments&)>>& roles() {
  static std::map<std::string, std::function<void(const Arguments&)>> all;
  return all;
}

}  // namespace

ChildRole::ChildRole(const std::string& name, std::function<void(const Arguments&)> body) {
  roles()[name] = std::move(body);
}

Child::Child(const std::string& role, const Arguments& arguments) {
  Arguments words = {"/proc/self/exe", std::string(kFlag), role};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
  socket_ = ends[0];
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  EXPECT_EQ(posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ), 0);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
}

Child::~Child() {
  signal(SIGKILL);
  if (pid_ > 0) waitpid(pid_, nullptr, 0);
  close(socket_);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it consumes the child's output
std::string Child::read_line() {
  std::string line;
  for (char c = 0; read(socket_, &c, 1) == 1 && c != '\n';) line += c;
  return line;
}

std::string Child::ask(const std::string& line) {
  send(socket_, (line + '\n').data(), line.size() + 1, MSG_NOSIGNAL);
  return read_line();
}

void Child::signal(int number) const {
  if (pid_ <= 0) return;
  kill(pid_, number);
  if (number == SIGSTOP) waitpid(pid_, nullptr, WUNTRACED);
}

}  // namespace weightwire::test

int main(int argc, char** argv) {
  if (argc > 2 && argv[1] == weightwire::test::kFlag) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::cout << std::unitbuf;
    weightwire::test::roles().at(argv[2])({argv + 3, argv + argc});
    return 0;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
