// JSON that someone else wrote. Only json.cc sees the parser, which is slow to compile.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/function_ref.h"

namespace seqfuse::models {

// Of a safetensors header, and of any other document. That is room for some 70,000 tensors.
inline constexpr size_t kMaxJsonBytes = size_t{8} << 20;

// A value, or the absence of one, that knows its place in a file. Asking for something that it is
// not throws an error that names that place. Null counts as absent, and so does any part of
// something absent.
//
// Python writes NaN and Infinity, which JSON lacks. They are read as strings, and so is a number
// that no double holds: only a field that is asked for a number minds them.
class Json {
 public:
  Json() = default;
  static Json Parse(std::string_view text, const std::string& file);
  static Json Read(const std::filesystem::path& file);

  explicit operator bool() const;
  bool is_text() const;
  bool is_object() const;
  bool is_array() const;
  const std::string& name() const { return name_; }

  Json operator[](const std::string& key) const;
  bool Has(const std::string& key) const;  // Even if it is null.
  void ForEachMember(FunctionRef<void(const std::string& key, const Json& value)> body) const;
  // An RFC 7386 merge patch. Either may be absent.
  Json PatchedWith(const Json& patch) const;

  int64_t size() const;  // Of an array.
  Json At(int64_t index) const;

  const std::string& Text() const;
  std::string TextOr(const std::string& otherwise) const { return *this ? Text() : otherwise; }
  bool FlagOr(bool otherwise) const;
  int64_t Integer(Range allowed) const;
  double Positive() const;
  double Number() const;
  std::string Dump() const;  // As JSON.

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string name, bool is_root = false)
      : value_(std::move(value)), name_(std::move(name)), is_root_(is_root) {}

  Json Member(const std::string& key, const nlohmann::json* value) const;
  void Expect(bool is_right, std::string_view kind) const;

  std::shared_ptr<const nlohmann::json> value_;  // It keeps the whole document.
  std::string name_;
  bool is_root_ = false;
};

}  // namespace seqfuse::models
