#pragma once

#include <string>
#include <vector>

#include "peer/lifecycle.h"
#include "subscriber/runtime.h"
#include "weightwire/subscriber.h"

namespace weightwire {

class Subscriber::Impl : public Lifecycle<SubscriberOptions, SubscriberRuntime> {
 public:
  using Lifecycle::declared;
  using Lifecycle::Lifecycle;
  using Lifecycle::runtime;
  RefreshHook hook;
  ProgressCallback on_progress;
  std::vector<std::string> engine_owned;
};

}  // namespace weightwire
