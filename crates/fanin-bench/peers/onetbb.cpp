// A oneTBB flow graph, as a peer for `fanin-bench dag`.
//
// Arguments: `default` or `lightweight`, the number of threads, the number of runs at once.
// Stdin: the number of nodes; for each node its number of parents and their indices; then repeat
// counts, each of which is answered with the nanoseconds that it took.

#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/global_control.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

namespace flow = oneapi::tbb::flow;

using Shape = std::vector<std::vector<std::size_t>>;
using Tensor = std::shared_ptr<const std::vector<float>>;

template <class Output, class Policy>
Policy policy_of(const flow::continue_node<Output, Policy>&);
using DefaultPolicy = decltype(policy_of(std::declval<flow::continue_node<flow::continue_msg>>()));

void require(bool holds, const char* otherwise) {
  if (!holds) {
    std::cerr << "onetbb: " << otherwise << '\n';
    std::_Exit(1);
  }
}

// One copy of the graph, with a `flow::graph` of its own so that lanes share no counter.
// A dependency graph's nodes pass their data through shared slots.
template <class Policy>
class Lane {
 public:
  Lane(const Shape& shape, bool check_order)
      : slots_(shape.size()), visits_(shape.size()), readers_(shape.size()) {
    for (std::size_t node = 0; node < shape.size(); ++node) {
      const auto& parents = shape[node];
      nodes_.emplace_back(graph_, [this, node, &parents, check_order](flow::continue_msg) noexcept {
        if (check_order) {
          for (auto parent : parents) {
            require(visits_[parent] == visits_[node] + 1, "a node ran before its parent");
          }
          ++visits_[node];
        }
        slots_[node] = parents.empty() ? input_ : take(parents.front());
        return flow::continue_msg{};
      });
      for (auto parent : parents) {
        flow::make_edge(nodes_[parent], nodes_[node]);
        ++readers_[parent];
      }
    }
  }

  void start() { nodes_.front().try_put(flow::continue_msg{}); }
  void finish() {
    graph_.wait_for_all();
    require(Tensor(std::move(slots_.back())) == input_, "the tensor was lost");
  }

 private:
  Tensor take(std::size_t parent) {
    if (readers_[parent] == 1) return std::move(slots_[parent]);
    return slots_[parent];
  }

  flow::graph graph_;
  Tensor input_ = std::make_shared<const std::vector<float>>(4, 1.0f);
  std::deque<flow::continue_node<flow::continue_msg, Policy>> nodes_;
  std::vector<Tensor> slots_;
  std::vector<std::atomic<std::size_t>> visits_;
  std::vector<std::size_t> readers_;
};

template <class Policy>
class Lanes {
 public:
  Lanes(const Shape& shape, std::size_t count, bool check_order) {
    while (lanes_.size() < count) lanes_.emplace_back(shape, check_order);
  }

  void run(std::size_t repeats) {
    while (repeats-- > 0) {
      for (auto& lane : lanes_) lane.start();
      for (auto& lane : lanes_) lane.finish();
    }
  }

 private:
  std::deque<Lane<Policy>> lanes_;
};

template <class Policy>
void serve(const Shape& shape, std::size_t at_once) {
  Lanes<Policy>(shape, at_once, true).run(3);
  Lanes<Policy> lanes(shape, at_once, false);
  for (std::size_t repeats; std::cin >> repeats;) {
    const auto start = std::chrono::steady_clock::now();
    lanes.run(repeats);
    const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start;
    std::cout << elapsed.count() << std::endl;
  }
}

std::size_t read_number() {
  std::size_t number = 0;
  require(static_cast<bool>(std::cin >> number), "expected a number on stdin");
  return number;
}

int main(int argc, char** argv) {
  require(argc == 4, "expected a policy, a number of threads and a number of runs");
  using oneapi::tbb::global_control;
  const global_control threads(global_control::max_allowed_parallelism, std::stoul(argv[2]));

  Shape shape(read_number());
  for (auto& parents : shape) {
    parents.resize(read_number());
    for (auto& parent : parents) parent = read_number();
  }
  if (std::string(argv[1]) == "lightweight") {
    serve<flow::lightweight>(shape, std::stoul(argv[3]));
  } else {
    serve<DefaultPolicy>(shape, std::stoul(argv[3]));
  }
}
