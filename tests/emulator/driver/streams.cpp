#include "emulator/driver/streams.hpp"

#include <chrono>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

struct CUgraph_st {
  std::vector<std::function<void(maskl::emulator::Progress&)>> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  unsigned long long id = [] {
    static unsigned long long count = 0;
    return ++count;
  }();
  maskl::emulator::Progress progress;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
  std::optional<std::chrono::steady_clock::time_point> recorded;
};

namespace maskl::emulator {
namespace {

thread_local int captures = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUstream_st& resolved(CUstream stream) {
  static auto& legacy = *new CUstream_st;
  thread_local CUstream_st per_thread;
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return *stream;
  require_context();
  return stream == CU_STREAM_PER_THREAD ? per_thread : legacy;
}

void offer_events(Functions& functions) {
  MASKL_OFFER(EventCreate, [](CUevent* event, unsigned) {
    require_context();
    *event = new CUevent_st;
  });
  MASKL_OFFER(EventDestroy, [](CUevent event) { delete event; });
  MASKL_OFFER(EventRecord, [](CUevent event, CUstream stream) {
    if (resolved(stream).capture) fault("the emulator cannot capture events");
    enqueue_serial(stream, [event] { event->recorded = std::chrono::steady_clock::now(); });
  });
  MASKL_OFFER(StreamWaitEvent, [](CUstream stream, CUevent, unsigned) {
    require(!resolved(stream).capture, "a capture cannot wait for work outside it",
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  });
  MASKL_OFFER(EventQuery, [](CUevent) { forbid_during_capture(); });
  MASKL_OFFER(EventElapsedTime, [](float* milliseconds, CUevent start, CUevent end) {
    require(start->recorded && end->recorded, "an event was never recorded", CUDA_ERROR_INVALID_HANDLE);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->recorded - *start->recorded).count();
  });
}

void offer_graphs(Functions& functions) {
  MASKL_OFFER(StreamBeginCapture, [](CUstream stream, CUstreamCaptureMode) {
    require(stream != nullptr && stream != CU_STREAM_LEGACY, "the legacy stream cannot be captured",
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!resolved(stream).capture, "the stream is already being captured", CUDA_ERROR_ILLEGAL_STATE);
    resolved(stream).capture = std::make_unique<CUgraph_st>();
    ++captures;
  });
  MASKL_OFFER(StreamEndCapture, [](CUstream stream, CUgraph* graph) {
    require(resolved(stream).capture != nullptr, "the stream is not being captured", CUDA_ERROR_ILLEGAL_STATE);
    *graph = resolved(stream).capture.release();
    --captures;
  });
  MASKL_OFFER(StreamIsCapturing, [](CUstream stream, CUstreamCaptureStatus* status) {
    *status = resolved(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
  MASKL_OFFER(ThreadExchangeStreamCaptureMode, [](CUstreamCaptureMode* mode) { std::swap(*mode, capture_mode); });
  MASKL_OFFER(GraphInstantiateWithFlags, [](CUgraphExec* executable, CUgraph graph, unsigned long long) {
    *executable = new CUgraphExec_st{*graph};
  });
  MASKL_OFFER(GraphLaunch, [](CUgraphExec executable, CUstream stream) {
    resolved(stream).progress = {};
    for (const auto& node : executable->nodes) enqueue(stream, node);
    resolved(stream).progress = {};
  });
  MASKL_OFFER(GraphDestroy, [](CUgraph graph) { delete graph; });
  MASKL_OFFER(GraphExecDestroy, [](CUgraphExec executable) { delete executable; });
}

}  // namespace

void enqueue(CUstream stream, std::function<void(Progress&)> work) {
  CUstream_st& queue = resolved(stream);
  if (queue.capture) {
    queue.capture->nodes.push_back(std::move(work));
  } else {
    work(queue.progress);
  }
}

void enqueue_serial(CUstream stream, std::function<void()> work) {
  enqueue(stream, [kept = std::move(work)](Progress& progress) {
    progress = {};
    kept();
  });
}

void forbid_during_capture() {
  require(captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "a stream is being captured",
          CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void offer_streams(Functions& functions) {
  MASKL_OFFER(StreamCreate, [](CUstream* stream, unsigned) {
    require_context();
    *stream = new CUstream_st;
  });
  MASKL_OFFER(StreamDestroy, [](CUstream stream) { delete stream; });
  MASKL_OFFER(StreamGetId, [](CUstream stream, unsigned long long* id) { *id = resolved(stream).id; });
  MASKL_OFFER(StreamSynchronize, [](CUstream stream) {
    require(!resolved(stream).capture, "the stream is being captured", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    resolved(stream).progress = {};
  });
  MASKL_OFFER(CtxSynchronize, [] {
    require(captures == 0, "a stream is being captured", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    resolved(nullptr).progress = {};
  });
  offer_events(functions);
  offer_graphs(functions);
}

}  // namespace maskl::emulator
