#pragma once

#include "transport/transport.h"

namespace weightwire {

std::unique_ptr<Transport> open_tcp_transport();

}  // namespace weightwire
