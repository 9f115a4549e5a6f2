#include "checkpoint/roles.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

namespace weightwire {
namespace {

// Patterns, with spaces between them. tests/trainers/test_kept_in_float32.py checks the table
// against what transformers loads as float32.
struct Kept {
  const char* model_types = "";
  const char* always = "";
  const char* under_float16 = "";
};

constexpr std::array kKept = {
    // Routers and their biases, attention sinks, and the decay rates of state-space layers.
    Kept{"*",
         "*.gate.weight *.gate.bias *.gate.wg.* *.router.* *router_bias *e_score_correction_bias "
         "*expert_bias *balancing_biases *A_log *dt_bias *.sinks",
         "*indexer.weights_proj.*"},
    Kept{"afmoe gpt_oss", "", "*norm.weight"},
    Kept{"apertus1p5", "*vision_tokenizer.* *audio_tokenizer.*"},
    Kept{"bailing_hybrid glm5_next*", "*conv1d* *hc_*"},
    Kept{"blip-2 instructblip*", "", "*query_tokens *qformer.*"},
    Kept{"deepseek_v4", "*hc_* *attn_sink *.ape *position_bias *norm.weight",
         "*compressor.* *indexer.scorer.*"},
    Kept{"dots3_note", "*.gate_weight"},
    Kept{"ergo", "*norm.weight *.scale *gate_kernel *tok_embeddings.*"},
    Kept{"ernie4_5_vl_moe", "*.gate.weight_1"},
    Kept{"flint", "*softmax_offset"},
    Kept{"hy_v4*", "*hc_* lm_head.* *indexer.k_norm.* *indexer.weights_proj.* *sink_param"},
    Kept{"inkling*", "*sconv.* *attn_res.* *_queries *forget_weight *gain_weight *global_scale",
         "*controllers.*"},
    Kept{"mistral_large4", "*lerope.*"},
    Kept{"muse_spark", "*_residual_gate.*"},
    Kept{"nemo_speechlm", "perception.*"},
    Kept{"rwkv", "", "*time_decay *time_first"},
    Kept{"t5 mt5 umt5 udop pop2piano", "", "*.wo.weight"},
    Kept{"voxtral", "*embed_positions.*"},
    Kept{"xlnet", "*mask_emb *rel_attn.? *rel_attn.r_?_bias *seg_embed"},
};

void append_words(const char* text, std::vector<std::string>& words) {
  std::istringstream stream(text);
  for (std::string word; stream >> word;) words.push_back(word);
}

// Empty if there is no config that says.
std::string model_type_in(const std::filesystem::path& folder) {
  std::ifstream stream(folder / "config.json");
  std::ostringstream text;
  text << stream.rdbuf();
  // Python writes Infinity and NaN, which JSON lacks. They are in the configs of state-space
  // models.
  std::string json = text.str();
  for (const std::string_view word : {"Infinity", "NaN"}) {
    for (std::size_t at = 0; (at = json.find(word, at)) != std::string::npos;) {
      json.replace(at, word.size(), "0");
    }
  }
  const auto config = nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
  const auto type = config.find("model_type");
  return type != config.end() && type->is_string() ? type->get<std::string>() : "";
}

}  // namespace

bool is_named_as_scales(const LogicalTensor& tensor) {
  static const std::vector<std::string> kPatterns = {
      "*_scale",        "*_scale_inv",   "*_scale_2", "*.scale",    "*[._]scales",
      "*.scale_weight", "*.scale_input", "*absmax",   "*quant_map", "*zero_point",
      "*.SCB",          "*.biases",      "*._amax"};
  return matches_any(kPatterns, tensor.name);
}

bool is_named_as_experts(const LogicalTensor& tensor) {
  return tensor.shape.size() == 3 && tensor.name.find("experts") != std::string::npos;
}

std::vector<std::string> float32_patterns(const std::filesystem::path& folder, DType dtype) {
  const std::string model_type = model_type_in(folder);
  std::vector<std::string> patterns;
  for (const Kept& kept : kKept) {
    std::vector<std::string> types;
    append_words(kept.model_types, types);
    if (!matches_any(types, model_type)) continue;
    append_words(kept.always, patterns);
    if (dtype == DType::kFloat16) append_words(kept.under_float16, patterns);
  }
  return patterns;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace weightwire
