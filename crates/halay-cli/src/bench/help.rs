//! The ends of the benchmarks' `--help`: methods, formats and limits.

pub const SWEEP: &str = "\
Sizes:
A size is rounded down to whole elements, and must hold one. Where it is cut into pieces, each has \
at least one element. A sweep has at most 10,000 sizes, and is refused if its buffers exceed the \
host's available memory or the control group's limit. A plot has up to 7 curves. One rank has no \
bus bandwidth. A collective with no operation or root ignores -o or -r.

Calls:
An allreduce is timed out of place and in place. Broadcast, reduce and allgather work in place, \
and the others out of place. On a GPU, the clock runs until the GPU has finished. With --compress, \
a result is wrong if it breaks the error bound.

Bursts:
Buffers are on the heap, aligned to a page. A burst has up to 200 calls on the same buffers. A sum \
or product in place grows with each call, so its burst ends while a skipped call would still show: \
an f32 sum runs 200 calls on 2 ranks and 66 on 8, but an 8-bit sum or a floating-point product \
runs only a few. Short bursts include more of the ranks' spread in leaving the barrier. Each call \
of a reduce has its own buffer, so over 128 KiB its bursts have one call. A repeat has fewer calls \
if filling and checking would make it last over four times --repeat-ms. Each measurement also \
checks one call alone, since a second could repair it; --fresh checks every call.";

pub const STEP: &str = "\
The file of --tensors:
Each line has a name and an element count, separated by blanks, tabs, commas or semicolons. Double \
quotes around a field are dropped, and blank lines and # comments are skipped. The file is UTF-8, \
or UTF-16 with a byte order mark, with any line ending. Names must differ, and a row of totals is \
refused. The limits are 16 MiB, 100,000 tensors, 1,024 bytes a name and 2^40 elements a tensor.

Models (tensors, elements):
  alexnet    16   61,100,840      resnet50   161   25,557,032
  vgg16      32  138,357,544      bert-base  199  109,482,240

--compute-ms:
The stand-in sleeps, for up to an hour. A model's layers share the time by their weights' \
multiplications, on images of 224 pixels or 128 tokens; other tensors share it by size. Steps are \
timed without it and then with it, and time_us is the second. The hidden share is \
1 - (step - compute) / communication alone.

Gradients are aligned to 64 bytes, and --compress adds error feedback. A parameter server's busbw \
is its algbw.

JSON keys of a step, beside those below:
  case, tensors, update     The model or file, its number of tensors, and --update
  batches, wire_type        An allreduce's mean fused transfers a step, and the type that travelled
  workers, servers, mode, staleness
                            Only for a parameter server, whose collective and algo are push-pull
  compute_us, communication_us, hidden, scaling_efficiency
                            Only with --compute-ms; the last two are shares from 0 to 1";

pub const KEYS: &str = "\
JSON keys:
  collective, ranks         What ran, and on how many ranks
  bytes, count              The size, and the elements in the buffer or in one of its pieces
  type, redop               Under Rust's names, such as f32 and product, or none
  root, compression         Only where there is one
  algo, transport           What carried the calls: auto if the library chose as it went, and
                            shared for buffers that were reduced where they lie
  device, placement         cpu or cuda; in-place or out-of-place
  time_us, worst_us         The median repeat and the worst
  algbw_gbytes_s            Bytes over time, in 10^9 bytes a second
  busbw_gbytes_s            That, times the collective's factor
  wrong                     Wrong elements, summed over bursts, ranks and passes
  out_of_place              An allreduce's other pass: its times, bandwidths and wrong";

pub const TUNING: &str = "\
--save-tuning:
Between rank 0 and one rank across the slowest link, a stream of 8-byte messages gives message_us, \
an 8-byte allreduce latency_us, and a 16 MiB allreduce gbytes_s. All ranks then try steps of 32K \
to 4M on a 16 MiB allreduce, and fusion sizes of 1M to 64M on ResNet-50's step, in as many rounds \
as --repeats, up to 5. A size displaces the built-in one only if its median is 3% better. An old \
file is replaced atomically.

In the file, keys may have any order and case. Blanks, = or : come before a value, and # or ; \
starts a comment. Times are from 0.001 to 1,000,000, gbytes_s from 0.00001 to 10,000, step_bytes \
from 4K to 16M, and fusion_bytes up to 16G. The file is UTF-8, or UTF-16 with a byte order mark, \
and at most 64 KiB.";

pub const LINKS: &str = "\
The matrix:
The lowest rank on each host speaks for it, and pairs with no host in common run at the same time. \
The receiver doubles a transfer until it lasts --repeat-ms, and reports the median of --repeats \
more. It checks up to 4 MiB of each.

The cards:
Each pair of interfaces is measured alone, over plain TCP, for about 0.4 s in each direction, \
whatever the timing flags say. This needs one more port on each host.

JSON rows, by their key collective:
  links       One direction: from, to, from_rank, to_rank, gbits_s, round_trip_us, wrong, slow
  rdma-ports  One direction of two ports: from, to, from_port, to_port, mtu_bytes, and either
              gbits_s and round_trip_us, or unreachable
  cards       One host: rank, host, level, check, what and fix, as in `halay doctor`, and cards,
              each with name, mtu_bytes, send_gbits_s, receive_gbits_s and faults. A fault is
              dead, slow, slow-link, mtu, dead-link, missing, unmeasured or unconnected";
