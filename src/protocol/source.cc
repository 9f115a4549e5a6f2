#include "protocol/source.h"

#include <algorithm>
#include <numeric>

namespace weightwire {

Source::Source(Host& host, DeltaLog log, std::uint32_t slots)
    : host_(host), log_(std::move(log)), slots_(slots), free_slots_(slots) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Source::add_feed(LinkId link, FeedPieces pieces, std::uint32_t max_chunk_bytes,
                      std::int64_t have) {
  const auto send = [this, link](const Message& message) { host_.send(link, message); };
  feeds_.try_emplace(link, log_, std::move(pieces), max_chunk_bytes, have, send)
      .first->second.advance();
}

void Source::remove_feed(LinkId link) {
  feeds_.erase(link);
  readers_.erase(link);
}

void Source::on_grant(LinkId link, const wire::GrantT& grant) {
  const auto feed = feeds_.find(link);
  if (feed == feeds_.end()) reject(grant);
  feed->second.on_grant(grant);
  feed->second.advance();
  ship_what_fits();
}

void Source::on_shipped(LinkId link, std::uint32_t slot, std::uint64_t sequence,
                        std::uint64_t checksum) {
  Feed& feed = feeds_.at(link);
  feed.on_shipped(sequence, checksum);
  feed.advance();
  release(slot);
}

void Source::release(std::uint32_t slot) {
  free_slots_.push_back(slot);
  ship_what_fits();
}

void Source::on_verdict(std::int64_t step, bool committed) {
  log_.decide(step, committed);
  advance_all();
}

void Source::choose_readers() {
  drop_unneeded();
  for (auto& [link, feed] : feeds_) {
    if (feed.would_fall_behind(dropped_through()) && feed.spend_patience()) readers_.insert(link);
  }
}

bool Source::has_readers() const {
  return std::any_of(readers_.begin(), readers_.end(), [this](LinkId link) {
    return feeds_.at(link).would_fall_behind(dropped_through());
  });
}

PassSpace Source::begin_pass(std::int64_t step) {
  readers_.clear();
  drop_unneeded();
  for (std::size_t count = log_.deltas_in_the_way(); count > 0; --count) {
    for (auto& [link, feed] : feeds_) feed.forgo(log_.deltas().front());
    log_.drop_oldest();
  }
  return log_.begin_pass(step);
}

void Source::end_pass(const DiffTotals& totals) {
  log_.end_pass(totals);
  advance_all();
}

std::int64_t Source::dropped_through() const {
  const std::size_t count = log_.deltas_in_the_way();
  return count == 0 ? kNoStep : log_.deltas()[count - 1].step;
}

void Source::drop_unneeded() {
  const auto needs_oldest = [this](const auto& feed) {
    return feed.second.needs(log_.deltas().front());
  };
  while (!log_.deltas().empty() && std::none_of(feeds_.begin(), feeds_.end(), needs_oldest)) {
    log_.drop_oldest();
  }
}

void Source::advance_all() {
  for (auto& [link, feed] : feeds_) feed.advance();
  ship_what_fits();
}

void Source::ship_what_fits() {
  // Feeds take turns, until a whole round has had nothing to ship. Each keeps to its share of the
  // slots, as one that stops in mid-write holds them until it is dropped.
  auto feed = feeds_.upper_bound(last_served_);
  for (std::size_t idle = 0; idle < feeds_.size() && !free_slots_.empty(); ++feed) {
    if (feed == feeds_.end()) feed = feeds_.begin();
    const std::optional<Shipment> shipment =
        feed->second.take_shipment(std::max<std::size_t>(1, slots_ / feeds_.size()));
    idle = shipment ? 0 : idle + 1;
    if (!shipment) continue;
    last_served_ = feed->first;
    const std::uint32_t slot = free_slots_.back();
    free_slots_.pop_back();
    host_.ship(feed->first, slot, *shipment);
  }
}

}  // namespace weightwire
