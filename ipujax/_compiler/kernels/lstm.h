// The three passes of ipujax/nn/_passes.py, which defines their operands and results.
//
// Time goes by in chunks. What does not depend on the step before is one large product for a chunk. The recurrence
// itself is shared out by rows, so that no thread waits for another from one step to the next.
#pragma once

#include "matmul.h"

struct LstmSizes {
  Index steps, rows, features, hidden;

  Index gates() const { return 4 * hidden; }
  Index chunk_steps() const { return std::clamp<Index>(512 / rows, 1, steps); }
  Index chunk_rows() const { return chunk_steps() * rows; }
  Index chunks() const { return divide_up(steps, chunk_steps()); }
  Range chunk(Index which) const { return Range{0, steps}.part(which, chunks()); }

  void share_rows(const Team& team, const std::function<void(Range)>& work) const {
    Index parts = std::min(team.size, divide_up(rows, kTileRows));
    team.share(parts, [&](Index part, Index) { work(Range{0, rows}.part(part, parts)); });
  }
};

// One step of one row. It turns the logits into the gates i, f, g, o, and updates c and, unless it is null, h.
inline void advance_cell(Index hidden, const float* bias, float* gates, float* c, float* h) {
  for (Index j = 0; j < hidden; j += kLanes) {
    Index left = hidden - j;
    Vector own[4];
    UNROLLED for (Index gate = 0, at = j; gate < 4; gate++, at += hidden) {
      own[gate] = (load(gates + at, left) + load(bias + at, left)) * (gate == 2 ? 1 : 0.5f);
    }
    take_tanh(own);  // sigmoid(x) = (tanh(x / 2) + 1) / 2
    UNROLLED for (Index gate = 0, at = j; gate < 4; gate++, at += hidden) {
      if (gate != 2) own[gate] = 0.5f * own[gate] + 0.5f;
      store(gates + at, own[gate], left);
    }
    store(c + j, own[1] * load(c + j, left) + own[0] * own[2], left);
  }
  if (!h) return;
  copy(h, c, hidden);
  take_tanh(h, hidden);
  for (Index j = 0, left = hidden; left > 0; j += kLanes, left -= kLanes) {
    store(h + j, load(gates + 3 * hidden + j, left) * load(h + j, left), left);
  }
}

// The way back through that step: it writes the logits' gradient, and updates dc. `d_output` may be null.
inline void reverse_cell(Index hidden, const float* gates, const float* previous_c, const float* d_output,
                         const float* dh, float* dc, float* d_logits) {
  auto gate = [=](Index which, Index j) { return load(gates + which * hidden + j, hidden - j); };
  for (Index j = 0, left = hidden; left > 0; j += kLanes, left -= kLanes) {  // the new c, in room that is still free
    store(d_logits + j, gate(1, j) * load(previous_c + j, left) + gate(0, j) * gate(2, j), left);
  }
  take_tanh(d_logits, hidden);
  for (Index j = 0, left = hidden; left > 0; j += kLanes, left -= kLanes) {
    Vector i = gate(0, j), f = gate(1, j), g = gate(2, j), o = gate(3, j), old_c = load(previous_c + j, left);
    Vector squashed = load(d_logits + j, left), d_new_h = load(dh + j, left);
    if (d_output) d_new_h += load(d_output + j, left);
    Vector d_new_c = load(dc + j, left) + d_new_h * o * (1 - squashed * squashed);
    store(d_logits + j, d_new_c * g * i * (1 - i), left);
    store(d_logits + hidden + j, d_new_c * old_c * f * (1 - f), left);
    store(d_logits + 2 * hidden + j, d_new_c * i * (1 - g * g), left);
    store(d_logits + 3 * hidden + j, d_new_h * squashed * o * (1 - o), left);
    store(dc + j, d_new_c * f, left);
  }
}

// What the forward pass and the rebuilding share: the weights, and their products with rows of x and of h.
struct LstmWeights {
  LstmSizes n;
  Panels kernel, recurrent;
  const Index *x_rows, *h_rows, *columns;

  LstmWeights(LstmSizes n, Workspace& workspace)
      : n(n),
        kernel(workspace, n.features, n.gates()),
        recurrent(workspace, n.hidden, n.gates()),
        x_rows(workspace.multiples(n.chunk_rows(), n.features)),
        h_rows(workspace.multiples(n.chunk_rows(), n.hidden)),
        columns(workspace.multiples(std::max(n.features, n.hidden), 1)) {}

  void fill(const Team& team, const float* kernel_values, const float* recurrent_values) const {
    kernel.fill(team, kernel_values);
    recurrent.fill(team, recurrent_values);
  }

  Left rows_of_h(const float* h) const { return {h, h_rows, columns, n.hidden}; }

  void project(const Team& team, const float* x, Range chunk, float* logits) const {
    Left inputs{x + chunk.begin * n.rows * n.features, x_rows, columns, n.features};
    multiply(team, inputs, chunk.size() * n.rows, kernel, {logits, n.gates(), Mode::kSet});
  }
};

struct LstmForward {
  using Sizes = LstmSizes;
  struct Arrays {
    const float *kernel, *recurrent, *bias, *x, *first_h, *first_c;
    float *h, *c, *outputs, *previous_cs, *gates;  // the last three may be null
  };

  Sizes n;
  LstmWeights weights;
  float* chunk_gates;

  LstmForward(Sizes n, Workspace& workspace)
      : n(n), weights(n, workspace), chunk_gates(workspace.take(n.chunk_rows() * n.gates())) {}

  void run(const Team& team, const Arrays& a) const {
    weights.fill(team, a.kernel, a.recurrent);
    copy(a.h, a.first_h, n.rows * n.hidden);
    copy(a.c, a.first_c, n.rows * n.hidden);
    for (Index which = 0; which < n.chunks(); which++) {
      Range chunk = n.chunk(which);
      float* gates = a.gates ? a.gates + chunk.begin * n.rows * n.gates() : chunk_gates;
      weights.project(team, a.x, chunk, gates);
      n.share_rows(team, [&](Range rows) {
        for (Index t = 0; t < chunk.size(); t++) step(a, chunk.begin + t, rows, gates + t * n.rows * n.gates());
      });
    }
  }

  void step(const Arrays& a, Index time, Range rows, float* gates) const {
    multiply(weights.rows_of_h(a.h), rows, weights.recurrent, {gates, n.gates(), Mode::kAdd});
    for (Index row = rows.begin; row < rows.end; row++) {
      Index state = row * n.hidden, kept = time * n.rows * n.hidden + state;
      if (a.previous_cs) copy(a.previous_cs + kept, a.c + state, n.hidden);
      advance_cell(n.hidden, a.bias, gates + row * n.gates(), a.c + state, a.h + state);
      if (a.outputs) copy(a.outputs + kept, a.h + state, n.hidden);
    }
  }
};

struct LstmRebuild {
  using Sizes = LstmSizes;
  struct Arrays {
    const float *kernel, *recurrent, *bias, *x, *first_h, *first_c, *outputs;
    float *previous_cs, *gates;
  };

  Sizes n;
  LstmWeights weights;
  float* c;

  LstmRebuild(Sizes n, Workspace& workspace) : n(n), weights(n, workspace), c(workspace.take(n.rows * n.hidden)) {}

  void run(const Team& team, const Arrays& a) const {
    weights.fill(team, a.kernel, a.recurrent);
    copy(c, a.first_c, n.rows * n.hidden);
    for (Index which = 0; which < n.chunks(); which++) {
      Range chunk = n.chunk(which);
      weights.project(team, a.x, chunk, a.gates + chunk.begin * n.rows * n.gates());
      if (chunk.begin == 0) add_recurrence(team, a.first_h, {0, 1}, a.gates);
      Range later{std::max<Index>(chunk.begin, 1), chunk.end};
      add_recurrence(team, a.outputs + (later.begin - 1) * n.rows * n.hidden, later, a.gates);
      n.share_rows(team, [&](Range rows) {
        for (Index time = chunk.begin; time < chunk.end; time++) step(a, time, rows);
      });
    }
  }

  void add_recurrence(const Team& team, const float* previous_hs, Range times, float* gates) const {
    Result logits{gates + times.begin * n.rows * n.gates(), n.gates(), Mode::kAdd};
    multiply(team, weights.rows_of_h(previous_hs), times.size() * n.rows, weights.recurrent, logits);
  }

  void step(const Arrays& a, Index time, Range rows) const {
    for (Index row = rows.begin; row < rows.end; row++) {
      Index kept = time * n.rows + row;
      copy(a.previous_cs + kept * n.hidden, c + row * n.hidden, n.hidden);
      advance_cell(n.hidden, a.bias, a.gates + kept * n.gates(), c + row * n.hidden, nullptr);
    }
  }
};

struct LstmBackward {
  struct Sizes : LstmSizes {
    Index input_gradients;  // the features if their gradient is wanted, and otherwise 0
  };
  struct Arrays {
    const float *kernel, *recurrent, *x, *first_h, *outputs, *previous_cs, *gates, *last_dh, *last_dc;
    const float* d_outputs;  // this may be null, as may d_x, or the three after it together
    float *dh, *dc, *d_x, *d_kernel, *d_recurrent, *d_bias;
  };

  Sizes n;
  Panels kernel_transposed, recurrent_transposed;
  Panels xs, previous_hs, d_logits;  // of a chunk, with a row for each step of each sample
  Index step_stride;
  float* step_logits;  // the gradient of one step's
  const Index *step_rows, *gate_columns, *x_rows, *x_columns, *h_rows, *h_columns, *logit_rows, *logit_columns, *zeros;

  LstmBackward(Sizes n, Workspace& workspace)
      : n(n),
        kernel_transposed(workspace, n.gates(), n.input_gradients),
        recurrent_transposed(workspace, n.gates(), n.hidden),
        xs(workspace, n.chunk_rows(), n.features),
        previous_hs(workspace, n.chunk_rows(), n.hidden),
        d_logits(workspace, n.chunk_rows(), n.gates()),
        step_stride(n.gates() + kLanes),  // so that the rows fall in different cache sets
        step_logits(workspace.take(n.rows * step_stride)),
        step_rows(workspace.multiples(n.rows, step_stride)),
        gate_columns(workspace.multiples(n.gates(), 1)),
        x_rows(xs.row_offsets(workspace)),
        x_columns(xs.column_offsets(workspace)),
        h_rows(previous_hs.row_offsets(workspace)),
        h_columns(previous_hs.column_offsets(workspace)),
        logit_rows(d_logits.row_offsets(workspace)),
        logit_columns(d_logits.column_offsets(workspace)),
        zeros(workspace.multiples(n.chunk_rows(), 0)) {}

  void run(const Team& team, const Arrays& a) const {
    kernel_transposed.fill_transposed(team, a.kernel);
    recurrent_transposed.fill_transposed(team, a.recurrent);
    copy(a.dh, a.last_dh, n.rows * n.hidden);
    copy(a.dc, a.last_dc, n.rows * n.hidden);
    for (Index which = n.chunks() - 1; which >= 0; which--) {
      Range chunk = n.chunk(which);
      Index count = chunk.size() * n.rows;
      n.share_rows(team, [&](Range rows) {
        for (Index time = chunk.end - 1; time >= chunk.begin; time--) step(a, time, chunk.begin, rows);
      });
      if (a.d_x) {
        Result d_x{a.d_x + chunk.begin * n.rows * n.features, n.features, Mode::kSet};
        multiply(team, {d_logits.data, logit_rows, logit_columns, n.gates()}, count, kernel_transposed, d_x);
      }
      if (a.d_kernel) add_weight_gradients(team, a, count, chunk.end == n.steps ? Mode::kSet : Mode::kAdd);
    }
  }

  void step(const Arrays& a, Index time, Index chunk_begin, Range rows) const {
    for (Index row = rows.begin; row < rows.end; row++) {
      Index kept = time * n.rows + row, in_chunk = kept - chunk_begin * n.rows, state = row * n.hidden;
      float* own = step_logits + row * step_stride;
      reverse_cell(n.hidden, a.gates + kept * n.gates(), a.previous_cs + kept * n.hidden,
                   a.d_outputs ? a.d_outputs + kept * n.hidden : nullptr, a.dh + state, a.dc + state, own);
      d_logits.set_row(in_chunk, own);
      xs.set_row(in_chunk, a.x + kept * n.features);
      previous_hs.set_row(in_chunk, time ? a.outputs + (kept - n.rows) * n.hidden : a.first_h + state);
    }
    multiply({step_logits, step_rows, gate_columns, n.gates()}, rows, recurrent_transposed,
             {a.dh, n.hidden, Mode::kSet});
  }

  void add_weight_gradients(const Team& team, const Arrays& a, Index count, Mode mode) const {
    static constexpr float kOne = 1;  // the input that a bias multiplies
    multiply(team, {xs.data, x_columns, x_rows, count}, n.features, d_logits, {a.d_kernel, n.gates(), mode});
    multiply(team, {previous_hs.data, h_columns, h_rows, count}, n.hidden, d_logits,
             {a.d_recurrent, n.gates(), mode});
    multiply(team, {&kOne, zeros, zeros, count}, 1, d_logits, {a.d_bias, n.gates(), mode});
  }
};
