#pragma once

#include <deque>
#include <vector>

#include "roles.h"

namespace weightwire::bench {

/// The bench's processes, which end with this object.
class Fleet {
 public:
  using Group = std::vector<Child*>;

  explicit Fleet(const Options& options);
  ~Fleet();

  [[nodiscard]] const Model& model() const { return setting_.model; }
  [[nodiscard]] const Group& trainers() const { return trainers_; }
  /// Replica by replica.
  [[nodiscard]] const Group& engines() const { return engines_; }

  /// Sends `verb`, with the fields of `request`, to each child.
  static void tell(const Group& group, const char* verb, Json request = Json::object());
  /// One answer from each child. Throws as soon as any child of the fleet fails.
  std::vector<Json> collect(const Group& group);
  std::vector<Json> ask(const Group& group, const char* verb, Json request = Json::object());

 private:
  Setting setting_;
  Buffer mirror_;
  Buffer metadata_;
  std::deque<Child> children_;
  Group trainers_;
  Group engines_;
};

}  // namespace weightwire::bench
