#include "protocol/messages.h"

#include "layout/dtype.h"

namespace weightwire {
namespace {

template <class Body>
constexpr wire::Body kTypeOf = wire::BodyTraits<typename Body::TableType>::enum_value;

template <std::size_t kIndex = 0>
Message unpack(const wire::Envelope& envelope) {
  if constexpr (kIndex == std::variant_size_v<Message>) {
    fail<ConnectionError>("it sent a kind of message that this release does not know");
  } else {
    using Body = std::variant_alternative_t<kIndex, Message>;
    if (envelope.body_type() != kTypeOf<Body>) return unpack<kIndex + 1>(envelope);
    Body body;
    static_cast<const typename Body::TableType*>(envelope.body())->UnPackTo(&body);
    return body;
  }
}

}  // namespace

std::vector<std::byte> encode(const Message& message) {
  flatbuffers::FlatBufferBuilder builder;
  std::visit(
      [&]<class Body>(const Body& body) {
        const auto packed = Body::TableType::Pack(builder, &body);
        wire::FinishEnvelopeBuffer(builder,
                                   wire::CreateEnvelope(builder, kTypeOf<Body>, packed.Union()));
      },
      message);
  const auto* bytes = reinterpret_cast<const std::byte*>(builder.GetBufferPointer());
  return {bytes, bytes + builder.GetSize()};
}

Message decode(std::span<const std::byte> frame) {
  constexpr flatbuffers::uoffset_t kMaxDepth = 8;
  constexpr flatbuffers::uoffset_t kMaxTables = 1 << 24;
  flatbuffers::Verifier verifier(reinterpret_cast<const std::uint8_t*>(frame.data()), frame.size(),
                                 kMaxDepth, kMaxTables);
  if (!wire::VerifyEnvelopeBuffer(verifier) || wire::GetEnvelope(frame.data())->body() == nullptr) {
    fail<ConnectionError>("it does not speak weightwire's protocol");
  }
  return unpack(*wire::GetEnvelope(frame.data()));
}

void reject(const Message& message) {
  const wire::Body type =
      std::visit([]<class Body>(const Body&) { return kTypeOf<Body>; }, message);
  fail<ConnectionError>("it sent an unexpected {} message", wire::EnumNameBody(type));
}

wire::RefusalT refusal_for(const Failure& failure) {
  return {.kind = static_cast<std::uint8_t>(failure.kind), .message = failure.message};
}

Failure failure_in(const wire::RefusalT& refusal) {
  return {static_cast<ErrorKind>(refusal.kind), refusal.message};
}

wire::Rect to_wire(const Rect& rect) { return {rect.row, rect.col, rect.rows, rect.cols}; }
Rect from_wire(const wire::Rect& rect) {
  return {rect.row(), rect.col(), rect.rows(), rect.cols()};
}

void write_layout(const Layout& layout, WireTensors& tensors, std::vector<wire::Slab>& slabs) {
  for (const LogicalTensor& tensor : layout.tensors) {
    tensors.push_back(std::make_unique<wire::TensorT>(
        wire::TensorT{.name = tensor.name,
                      .shape = tensor.shape,
                      .dtype = static_cast<std::uint8_t>(tensor.dtype)}));
  }
  for (const Slab& slab : layout.slabs) {
    slabs.emplace_back(to_wire(slab.rect), slab.tensor, slab.storage);
  }
}

Layout read_layout(const WireTensors& tensors, const std::vector<wire::Slab>& slabs) {
  Layout layout;
  for (const auto& tensor : tensors) {
    if (tensor->name.size() > kMaxNameBytes || !is_dtype(tensor->dtype) ||
        !shape_problem(tensor->shape).empty()) {
      fail<LayoutError>("tensor {} of a peer's layout is malformed", layout.tensors.size());
    }
    layout.tensors.push_back({tensor->name, tensor->shape, static_cast<DType>(tensor->dtype)});
  }
  for (const wire::Slab& sent : slabs) {
    const Slab slab{sent.tensor(), from_wire(sent.rect()), sent.storage()};
    if (slab.tensor >= layout.tensors.size() || slab.storage > layout.slabs.size() ||
        !lies_within(slab.rect, layout.tensors[slab.tensor].matrix())) {
      fail<LayoutError>("slab {} of a peer's layout is malformed", layout.slabs.size());
    }
    layout.slabs.push_back(slab);
  }
  return layout;
}

void write_routes(const std::vector<Route>& routes, wire::PlanT& plan) {
  for (const Route& route : routes) {
    wire::RouteT& sent = *plan.routes.emplace_back(std::make_unique<wire::RouteT>());
    sent.source = route.source;
    sent.request = std::make_unique<wire::Request>(to_wire(route.window), route.source_slab);
    sent.served = static_cast<std::uint8_t>(route.served);
    sent.targets = route.targets;
  }
}

std::vector<Route> read_routes(const wire::PlanT& plan) {
  std::vector<Route> routes;
  for (const auto& sent : plan.routes) {
    const bool in_order = routes.empty() || routes.back().source <= sent->source;
    if (!in_order || sent->source >= plan.sources.size() || !sent->request ||
        !is_dtype(sent->served) || sent->targets.empty()) {
      fail<ConnectionError>("route {} of its plan is malformed", routes.size());
    }
    routes.push_back({sent->source, sent->request->slab(), from_wire(sent->request->window()),
                      static_cast<DType>(sent->served), sent->targets});
  }
  return routes;
}

}  // namespace weightwire
