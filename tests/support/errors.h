#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>

namespace weightwire::test {

/// Whether `call` throws an ErrorClass whose message has all of `parts`.
template <class ErrorClass, class Call>
testing::AssertionResult throws(const Call& call, std::initializer_list<std::string_view> parts) {
  try {
    call();
  } catch (const ErrorClass& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) != std::string_view::npos) continue;
      return testing::AssertionFailure() << "'" << part << "' is not in: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace weightwire::test
