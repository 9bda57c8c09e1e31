# The figures of docs/performance.md, each in a file of its own. A second run goes on where the first one stopped.
# Run precompile.py first: `convforge bench` compiles one kernel at a time.
PYTHON ?= python3
RESULTS ?= results
export PYTHONPATH := $(abspath ../src)

BENCH := $(PYTHON) -m convforge bench --csv
START := $(PYTHON) unchanged.py start
RUN := $(PYTHON) -m convforge run -c 128 -k 128 --input 513x513 --padding 0 --dtype bf16 --direction forward

conv = $(BENCH) $(RESULTS)/conv.csv --plot $(RESULTS)/speed.png
held-out = $(BENCH) $(RESULTS)/held-out.csv held-out.csv
without-wgmma = CONVFORGE_TARGET=a100 $(BENCH) $(RESULTS)/without-wgmma.csv
tf32 = $(BENCH) $(RESULTS)/tf32.csv --dtype fp32 --precision tf32
fused = $(BENCH) $(RESULTS)/fused.csv --suite fused --family dense,pointwise
quantized = $(BENCH) $(RESULTS)/quantized.csv --suite quantized --family dense
pool = $(BENCH) $(RESULTS)/pool.csv --suite pool
norm = $(BENCH) $(RESULTS)/norm.csv --suite norm
tensor = $(BENCH) $(RESULTS)/tensor.csv --suite tensor
choice = $(PYTHON) sweep.py && $(PYTHON) sweep.py held-out.csv
host = $(PYTHON) overhead.py
first-call = $(PYTHON) first_call.py
models = $(PYTHON) models.py --output $(RESULTS)/models.json
unchanged = $(PYTHON) unchanged.py speed
first-step = $(START) resnet50 && $(START) efficientnet-b0
first-step += && $(START) resnet50 --no-precompile && $(START) resnet50 --no-precompile --no-wait
# `unchanged` has filled the cache.
first-step += && $(START) resnet50 --no-precompile --no-empty-cache
sizes = $(PYTHON) unchanged.py sizes --count 100
draw = $(PYTHON) draw.py 4 > $(RESULTS)/drawn.csv && $(BENCH) $(RESULTS)/draw.csv $(RESULTS)/drawn.csv
decoders = $(PYTHON) decoders.py && $(PYTHON) decoders.py cogvideox hifigan --ways eager,back-end
# The second batch has more than 2^31 elements.
large-batch = $(RUN) -n 63 && $(RUN) -n 64

FIGURES := conv held-out without-wgmma tf32 fused quantized pool norm tensor choice host first-call models
FIGURES += unchanged first-step sizes draw decoders large-batch

.PHONY: all $(FIGURES)
.NOTPARALLEL:
.DELETE_ON_ERROR:

all: $(FIGURES)

$(FIGURES): %: $(RESULTS)/%.txt

$(RESULTS)/%.txt:
	mkdir -p $(RESULTS)
	($($*)) > $@
