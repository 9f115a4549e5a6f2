#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/failure.h"

namespace weightwire {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

// In the order of DType.
constexpr std::array<std::string_view, 22> kDTypeNames = {
    "BF16",    "F16",  "F32", "F64", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ",
    "F8_E8M0", "I8",   "I16", "I32", "I64",     "U8",          "U16",     "U32",
    "U64",     "BOOL", "C64", "F4",  "F6_E2M3", "F6_E3M2"};

// The last extent of a packed dtype counts values in a file, and bytes in the library. This is
// how many bits of a byte one value takes, and 8 for all other dtypes.
std::int64_t packed_bits(DType dtype) {
  if (dtype == DType::kFloat4E2M1FNX2) return 4;
  return dtype == DType::kFloat6E2M3Packed || dtype == DType::kFloat6E3M2Packed ? 6 : 8;
}

Shape rescale_rows(const LogicalTensor& tensor, std::int64_t times, std::int64_t over) {
  Shape shape = tensor.shape;
  if (times == over) return shape;
  if (shape.empty() || shape.back() * times % over != 0) {
    fail<CheckpointError>("the rows of '{}', {}, are not whole values in whole bytes", tensor.name,
                          tensor.kind());
  }
  shape.back() = shape.back() * times / over;
  return shape;
}

std::ifstream open_file(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) fail<CheckpointError>("cannot open {}: {}", file.string(), std::strerror(errno));
  return stream;
}

// A header is shallow. The limit keeps a hostile one from exhausting memory and the stack. The
// parser's own callback could check it, but then takes quadratic time.
bool is_shallow(std::string_view json) {
  constexpr int kDeepest = 16;
  int depth = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < json.size() && depth <= kDeepest; ++at) {
    const char next = json[at];
    if (next == '\\') ++at;
    if (next == '"') quoted = !quoted;
    if (quoted) continue;
    if (next == '[' || next == '{') ++depth;
    if (next == ']' || next == '}') --depth;
  }
  return depth <= kDeepest;
}

Json parse_json(std::string_view text, const fs::path& file) {
  if (!is_shallow(text))
    fail<CheckpointError>("{} holds JSON that is nested too deeply", file.string());
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    fail<CheckpointError>("{} is damaged, so fetch it again: {}", file.string(), error.what());
  }
}

std::uint64_t whole_number(const Json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > std::uint64_t{1} << 62) {
    throw CheckpointError(value.dump(-1, ' ', true) + " is not a size");
  }
  return value.get<std::uint64_t>();
}

StoredTensor parse_entry(const std::string& name, const Json& entry) {
  const std::string dtype = entry.at("dtype").get<std::string>();
  const auto* known = std::find(kDTypeNames.begin(), kDTypeNames.end(), dtype);
  if (known == kDTypeNames.end()) fail<CheckpointError>("dtype {} is not supported", dtype);
  StoredTensor stored{{name, {}, static_cast<DType>(known - kDTypeNames.begin())}};
  for (const Json& extent : entry.at("shape").get_ref<const Json::array_t&>()) {
    stored.tensor.shape.push_back(static_cast<std::int64_t>(whole_number(extent)));
  }
  if (const std::string problem = shape_problem(stored.tensor.shape); !problem.empty()) {
    fail<CheckpointError>("its shape {}", problem);
  }
  stored.tensor.shape = rescale_rows(stored.tensor, packed_bits(stored.tensor.dtype), 8);
  const Json& offsets = entry.at("data_offsets");
  stored.offset = whole_number(offsets.at(0));
  stored.bytes = stored.tensor.matrix().elements() * dtype_size(stored.tensor.dtype);
  if (whole_number(offsets.at(1)) != stored.offset + stored.bytes) {
    fail<CheckpointError>("its offsets do not span the {} bytes of {} {}", stored.bytes, dtype,
                          describe(stored.tensor.shape));
  }
  return stored;
}

// The format allows no hole, overlap or tail, and so a wrong header length cannot shift the data.
void require_end_to_end(std::vector<StoredTensor>& tensors, const fs::path& file, std::uint64_t end,
                        std::uint64_t file_bytes) {
  std::ranges::sort(tensors, {},
                    [](const StoredTensor& each) { return std::pair(each.offset, each.bytes); });
  for (const StoredTensor& stored : tensors) {
    if (stored.offset != end) {
      fail<CheckpointError>(
          "{} is damaged, so fetch it again: '{}' does not start where the data before it ends",
          file.string(), stored.tensor.name);
    }
    end += stored.bytes;
  }
  if (end != file_bytes) {
    fail<CheckpointError>(
        {.cause =
             fmt::format("{} is {}: it has {} bytes, and its header describes {}", file.string(),
                         end > file_bytes ? "cut off" : "damaged", file_bytes, end),
         .remedy = "fetch it again"});
  }
}

std::vector<StoredTensor> list_file(const fs::path& file) {
  std::ifstream stream = open_file(file);
  const std::uint64_t file_bytes = fs::file_size(file);
  std::array<char, 8> start{};
  stream.read(start.data(), start.size());
  if (std::string_view(start.data(), start.size()) == "version ") {
    fail<CheckpointError>(
        {.cause = fmt::format("{} is a Git LFS pointer, not the weights", file.string()),
         .remedy = "run `git lfs pull`"});
  }
  const auto header_bytes = std::bit_cast<std::uint64_t>(start);
  if (header_bytes > kMaxHeaderBytes) {
    fail<CheckpointError>("{} is not a safetensors file", file.string());
  }
  if (file_bytes < start.size() + header_bytes) {
    fail<CheckpointError>({.cause = fmt::format("{} is cut off inside its header, at {} bytes",
                                                file.string(), file_bytes),
                           .remedy = "fetch it again"});
  }
  std::string header(header_bytes, '\0');
  stream.read(header.data(), static_cast<std::streamsize>(header_bytes));
  return parse_safetensors_header(header, file, file_bytes);
}

std::map<std::string, std::set<std::string>> read_index(const fs::path& index) {
  std::ifstream stream = open_file(index);
  const Json json = parse_json(std::string(std::istreambuf_iterator<char>(stream), {}), index);
  const auto map = json.find("weight_map");
  const auto is_name = [](const Json& value) { return value.is_string(); };
  if (map == json.end() || !map->is_object() || !std::all_of(map->begin(), map->end(), is_name)) {
    fail<CheckpointError>("{} has no weight_map from tensors to files", index.string());
  }
  std::map<std::string, std::set<std::string>> names_by_file;
  for (const auto& [name, file] : map->items()) names_by_file[file.get<std::string>()].insert(name);
  return names_by_file;
}

bool lists_files_that_exist(const fs::path& index) {
  try {
    return std::ranges::all_of(read_index(index), [&](const auto& entry) {
      return fs::exists(index.parent_path() / entry.first);
    });
  } catch (const CheckpointError&) {
    return false;
  }
}

std::vector<StoredTensor> list_indexed(const fs::path& index) {
  std::vector<StoredTensor> tensors;
  for (auto& [name, wanted] : read_index(index)) {
    const fs::path file = index.parent_path() / name;
    if (!fs::exists(file)) {
      fail<CheckpointError>({.cause = fmt::format("the shard {} is missing, though {} lists it",
                                                  file.string(), index.filename().string()),
                             .remedy = "fetch it"});
    }
    for (StoredTensor& stored : list_file(file)) {
      if (wanted.erase(stored.tensor.name) != 0) tensors.push_back(std::move(stored));
    }
    if (!wanted.empty()) {
      fail<CheckpointError>(
          {.cause = fmt::format("{} lacks {}, which the index puts there", file.string(),
                                name_a_few({wanted.begin(), wanted.end()})),
           .remedy = "fetch both again"});
    }
  }
  return tensors;
}

// Without an index, only names such as model-00002-of-00004.safetensors show that one is missing.
void require_all_shards(const std::vector<fs::path>& files) {
  for (const fs::path& file : files) {
    const std::string stem = file.stem().string();
    const std::size_t of = stem.rfind("-of-");
    if (of == std::string::npos) continue;
    const auto expected = std::strtol(stem.c_str() + of + 4, nullptr, 10);
    const auto found = std::count_if(files.begin(), files.end(), [&](const fs::path& other) {
      return other.stem().string().ends_with(stem.substr(of));
    });
    if (found >= expected) continue;
    fail<CheckpointError>({.cause = fmt::format("a shard is missing: {} has {} of {}",
                                                file.parent_path().string(), found, expected),
                           .remedy = "fetch the rest"});
  }
}

std::vector<StoredTensor> list_folder(const fs::path& folder) {
  std::vector<fs::path> files;
  std::vector<fs::path> indexes;
  bool has_pickles = false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with('.')) continue;
    if (name.ends_with(".safetensors")) files.push_back(entry.path());
    if (name.ends_with(".safetensors.index.json")) indexes.push_back(entry.path());
    has_pickles |= name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth");
  }
  const fs::path whole = folder / kWholeFile;
  const fs::path index = folder / kIndexFile;
  // Saving in shards leaves an earlier whole file in place, and saving whole leaves the index.
  if (fs::exists(whole) && fs::exists(index) &&
      fs::last_write_time(index) > fs::last_write_time(whole) && lists_files_that_exist(index)) {
    return list_indexed(index);
  }
  if (fs::exists(whole)) return list_file(whole);
  if (fs::exists(index)) return list_indexed(index);
  if (indexes.size() == 1) return list_indexed(indexes.front());
  if (files.empty()) {
    fail<CheckpointError>("{} has no .safetensors file{}", folder.string(),
                          has_pickles
                              ? ", only PyTorch pickles such as .bin; convert them to safetensors"
                              : "; give the folder that holds the model's weights");
  }
  require_all_shards(files);
  std::vector<StoredTensor> tensors;
  for (const fs::path& file : files) {
    for (StoredTensor& stored : list_file(file)) tensors.push_back(std::move(stored));
  }
  return tensors;
}

}  // namespace

std::vector<StoredTensor> parse_safetensors_header(std::string_view header, const fs::path& file,
                                                   std::uint64_t file_bytes) {
  const Json json = parse_json(header, file);
  if (!json.is_object()) fail<CheckpointError>("{} is not a safetensors file", file.string());
  std::vector<StoredTensor> tensors;
  const std::uint64_t data_at = sizeof(std::uint64_t) + header.size();
  for (const auto& [name, entry] : json.items()) {
    if (name == "__metadata__") continue;
    try {
      tensors.push_back(parse_entry(name, entry));
    } catch (const std::exception& error) {
      fail<CheckpointError>("{}: cannot read tensor '{}': {}", file.string(), name, error.what());
    }
    tensors.back().file = file;
    tensors.back().offset += data_at;
  }
  require_end_to_end(tensors, file, data_at, file_bytes);
  return tensors;
}

std::vector<StoredTensor> list_checkpoint(const fs::path& path) {
  std::vector<StoredTensor> tensors;
  try {
    if (!fs::exists(path)) {
      fail<CheckpointError>({.cause = fmt::format("{} does not exist", path.string()),
                             .remedy = "give a local folder of safetensors files"});
    }
    const bool is_index = path.extension() == ".json";
    tensors = fs::is_directory(path) ? list_folder(path)
              : is_index             ? list_indexed(path)
                                     : list_file(path);
  } catch (const fs::filesystem_error& error) {
    fail<CheckpointError>("cannot read {}: {}", error.path1().string(), error.code().message());
  }
  std::sort(tensors.begin(), tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return a.tensor.name < b.tensor.name;
  });
  const auto twice = std::adjacent_find(
      tensors.begin(), tensors.end(),
      [](const StoredTensor& a, const StoredTensor& b) { return a.tensor.name == b.tensor.name; });
  if (twice != tensors.end()) {
    fail<CheckpointError>(
        {.cause = fmt::format("'{}' is in both {} and {}", twice->tensor.name, twice->file.string(),
                              std::next(twice)->file.string()),
         .remedy = "keep one checkpoint in the folder"});
  }
  return tensors;
}

std::string lay_out_safetensors(std::vector<StoredTensor>& tensors, const Version& version) {
  // Widest first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const StoredTensor& stored) {
    return dtype_size(stored.tensor.dtype);
  });
  Json json = {{"__metadata__", {{"format", "pt"}, {"weightwire_cache_key", version.cache_key()}}}};
  std::uint64_t end = 0;
  for (StoredTensor& stored : tensors) {
    const LogicalTensor& tensor = stored.tensor;
    if (json.contains(tensor.name)) {
      fail<CheckpointError>("safetensors cannot hold a tensor named '{}'", tensor.name);
    }
    stored.bytes = tensor.matrix().elements() * dtype_size(tensor.dtype);
    stored.offset = std::exchange(end, end + stored.bytes);
    json[tensor.name] = {{"dtype", kDTypeNames.at(static_cast<std::size_t>(tensor.dtype))},
                         {"shape", rescale_rows(tensor, 8, packed_bits(tensor.dtype))},
                         {"data_offsets", {stored.offset, end}}};
  }
  std::string header;
  try {
    header = json.dump();
  } catch (const Json::exception& error) {
    fail<CheckpointError>("safetensors needs names in UTF-8: {}", error.what());
  }
  header.resize(align_up(header.size(), 8), ' ');
  if (header.size() > kMaxHeaderBytes) {
    fail<CheckpointError>("one safetensors file cannot describe {} tensors", tensors.size());
  }
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  header.insert(header.begin(), length.begin(), length.end());
  for (StoredTensor& stored : tensors) stored.offset += header.size();
  return header;
}

}  // namespace weightwire
