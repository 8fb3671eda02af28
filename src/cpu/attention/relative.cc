#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/relative.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Each patch lays the tables out anew, which with this many rows is a small part of its work. Its
// terms (400 KB) stay in the second-level cache.
constexpr int64_t kPatchRows = 16 * kStripRows;
// A strip of content is as tall as a panel is wide. Its band then starts at a panel's edge, and is
// one panel wider than its terms.
constexpr int64_t kStrip = kPanelWidth;

// The content is the queries, against relative_keys, or the keys, against relative_queries.
enum Side : uint8_t { kQueries, kKeys };

const Tensor& TableOf(const AttentionTensors& t, Side side) {
  return side == kQueries ? t.relative_keys : t.relative_queries;
}

int64_t IfRelative(const AttentionTensors& t, int64_t extent) {
  return t.relative_buckets ? extent : 0;
}

// The distances between some content and some positions on the other side. The first is from the
// last content to the first of those.
class Distances {
 public:
  Distances(const AttentionTensors& t, Side side, Range content, Range others)
      : t_(t),
        side_(side),
        first_(others.begin - (content.end - 1)),
        count_(content.size() + others.size() - 1) {}

  int64_t count() const { return count_; }
  int64_t Bucket(int64_t i) const {
    return RelativeBucket(t_, side_ == kQueries ? first_ + i : -(first_ + i));
  }
  // A head's table with a row for each, times `factor`.
  Matrix Table(int64_t head, float factor, const Matrix& room) const {
    const Matrix table = Matrix::Of(TableOf(t_, side_), head);
    for (int64_t i = 0; i < count_; ++i) {
      ForEachVector(table.columns, [=, from = table.At(Bucket(i)), to = room.At(i)](auto at) {
        at.Store(to, at.Load(from) * Splat(factor));
      });
    }
    return room.Rows({0, count_});
  }

 private:
  const AttentionTensors& t_;
  Side side_;
  int64_t first_, count_;
};

Range InWholeStrips(Range range) {
  return {range.begin, range.begin + RoundUp(range.size(), kStrip)};
}

// The [rows, others] terms within the band of `height` rows of content.
Matrix TermsIn(const Matrix& band, int64_t height, int64_t rows, int64_t others) {
  return {band.At(0, height - 1), rows, others, band.row_stride - 1};
}

}  // namespace

RelativeScores::RelativeScores(Context& context, const AttentionTensors& t,
                               const Multiplier& multiply, float scale)
    : t_(t),
      multiply_(multiply),
      scale_(scale),
      table_(context, IfRelative(t, kPatchRows + kKeyBlock), t.query.shape[3]),
      content_(context, IfRelative(t, kStrip), t.query.shape[3]),
      query_bands_(context, IfRelative(t, kPatchRows), kKeyBlock + kStrip),
      key_band_(context, IfRelative(t, kStrip), kPatchRows + kStrip),
      table_panels_(
          context.Private<float>(IfRelative(t, kPatchRows + kKeyBlock), t.query.shape[3])),
      key_terms_(context.Private<float>(IfRelative(t, kPatchRows), kKeyBlock)) {}

void RelativeScores::Prepare(int thread, const Head& head, Range rows, Patch wanted,
                             Patch& ready) const {
  if (ready.head == wanted.head && ready.columns.begin == wanted.columns.begin &&
      ready.rows.contains(rows.begin) && rows.end <= ready.rows.end) {
    return;
  }
  ready = {wanted.head, wanted.rows.From(wanted.rows.begin, kPatchRows), wanted.columns};
  const Range queries = InWholeStrips(ready.rows), keys = InWholeStrips(ready.columns);
  if (t_.relative_keys) {
    const Matrix table = TableInPanels(
        thread, Distances(t_, kQueries, queries, keys).Table(head.index, 1, table_[thread]));
    const Matrix content = QueryRows(t_.query, head).Rows(ready.rows);
    for (int64_t first = 0; first < content.rows; first += kStrip) {
      MultiplyStrip(thread, content, first, table,
                    query_bands_[thread].Block({first, first + kStrip}, {0, keys.size() + kStrip}));
    }
  }
  if (t_.relative_queries) {
    const Matrix table = TableInPanels(
        thread, Distances(t_, kKeys, keys, queries).Table(head.index, 1, table_[thread]));
    const Matrix content = KeyRows(t_.key, head).Rows(ready.columns);
    const Matrix band = key_band_[thread].Columns({0, queries.size() + kStrip});
    const Matrix terms = Matrix::Panels(key_terms_[thread], queries.size(), keys.size());
    for (int64_t first = 0; first < content.rows; first += kStrip) {
      MultiplyStrip(thread, content, first, table, band);
      const Range strip = Range{0, content.rows}.From(first, kStrip);
      Pack(TermsIn(band, kStrip, strip.size(), queries.size()).Transposed(), terms.Columns(strip));
    }
  }
}

Matrix RelativeScores::TableInPanels(int thread, const Matrix& table) const {
  const Matrix panels = Matrix::Panels(table_panels_[thread], table.columns, table.rows);
  Pack(table.Transposed(), panels);
  return panels;
}

void RelativeScores::MultiplyStrip(int thread, const Matrix& content, int64_t first,
                                   const Matrix& table, const Matrix& band) const {
  const Range strip = Range{0, content.rows}.From(first, kStrip);
  const Matrix scaled = content_[thread].Rows(strip - first);
  LoadRows(content.Rows(strip), scaled, scale_);
  const int64_t nearest = RoundUp(content.rows, kStrip) - kStrip - first;
  multiply_.InCache(
      thread, {scaled, table.Columns({nearest, nearest + band.columns}), band.Rows(strip - first)});
}

void RelativeScores::Add(int thread, const Patch& ready, Range rows, Range columns,
                         const Matrix& scores) const {
  const Range local = InWholeStrips(columns - ready.columns.begin);
  const Matrix of_keys =
      Matrix::Panels(key_terms_[thread], InWholeStrips(ready.rows).size(), kKeyBlock);
  const Matrix bands = query_bands_[thread];
  const bool has_query_terms(t_.relative_keys), has_key_terms(t_.relative_queries);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t i = row - ready.rows.begin;
    const float* of_query = bands.At(i, kStrip - 1 - i % kStrip);
    float* to = scores.At(row - rows.begin);
    for (int64_t column = local.begin; column < local.end; column += kLanes, to += kLanes) {
      Vec sum = Load(to);
      if (has_query_terms) sum += Load(of_query + column);
      if (has_key_terms) sum += Load(of_keys.At(i, column));
      Store(to, sum);
    }
  }
}

RelativeGradients::RelativeGradients(Context& context, const Backward<AttentionTensors>& t,
                                     const Multiplier& multiply, float scale, int64_t lanes,
                                     int64_t most_rows)
    : t_(t.forward),
      grad_(t.grad),
      multiply_(multiply),
      scale_(scale),
      table_(context, IfRelative(t_, most_rows + kKeyBlock), t_.query.shape[3]),
      content_(context, IfRelative(t_, std::max(most_rows, kKeyBlock)), t_.query.shape[3]),
      band_(context, IfRelative(t_, std::max(most_rows, kKeyBlock)), most_rows + kKeyBlock) {
  const Tensor& table = grad_.relative_keys ? grad_.relative_keys : grad_.relative_queries;
  if (!table) return;
  sums_ =
      context.Scratch(DType::kFloat32, {2, lanes, table.shape[0], table.shape[1], table.shape[2]});
}

void RelativeGradients::Start(int threads) const { ZeroView(sums_, threads); }

void RelativeGradients::Add(int thread, const Masks& masks, const Head& head, Range rows,
                            Range columns, const Matrix& grad_scores,
                            const Matrix& grad_keys) const {
  for (const Side side : {kQueries, kKeys}) {
    if (!TableOf(t_, side)) continue;
    const Range own = side == kQueries ? rows : columns, others = side == kQueries ? columns : rows;
    const Distances distances(t_, side, own, others);
    const Matrix band = band_[thread].Block({0, own.size()}, {0, distances.count()});
    const Matrix terms = TermsIn(band, own.size(), own.size(), others.size());
    ZeroRows(band);
    for (int64_t row = 0; row < rows.size(); ++row) {
      const float* from = grad_scores.At(row);
      if (side == kQueries) CopyRow(from, terms.At(row), columns.size());
      for (int64_t i = 0; side == kKeys && i < columns.size(); ++i) *terms.At(i, row) = from[i];
    }

    if (side == kQueries ? grad_.query : grad_.key) {
      multiply_(thread,
                {.left = band,
                 .right = distances.Table(head.index, scale_, table_[thread]),
                 .out = side == kQueries ? QueryRows(grad_.query, head).Rows(rows) : grad_keys,
                 .add = true});
    }
    if (!TableOf(grad_, side)) continue;
    const Matrix content = content_[thread].Rows({0, own.size()});
    LoadRows((side == kQueries ? QueryRows(t_.query, head) : KeyRows(t_.key, head)).Rows(own),
             content, scale_);
    if (side == kKeys) {
      masks.ForEachPadding(head, columns, [&](int64_t column) {
        FillRow(content.At(column - columns.begin), content.columns);
      });
    }
    const Matrix by_distance = table_[thread].Rows({0, distances.count()});
    multiply_(thread, {band.Transposed(), content, by_distance});
    const Matrix sums = Matrix::Of(sums_, int64_t{side}, head.sample % sums_.shape[1], head.index);
    for (int64_t i = 0; i < distances.count(); ++i)
      AddRow(by_distance.At(i), sums.At(distances.Bucket(i)), sums.columns);
  }
}

void RelativeGradients::Finish(const Team& team) const {
  for (const Side side : {kQueries, kKeys}) {
    const Tensor& gradient = TableOf(grad_, side);
    if (!gradient) continue;
    const int64_t buckets = gradient.shape[1], width = gradient.shape[2];
    const Range mine = team.Share(gradient.shape[0] * buckets);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      float* total = gradient.pointer<float>(i / buckets, i % buckets);
      FillRow(total, width);
      for (int64_t lane = 0; lane < sums_.shape[1]; ++lane)
        AddRow(sums_.pointer<float>(int64_t{side}, lane, i / buckets, i % buckets), total, width);
    }
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
