# Each target does the set-up that it needs. docs/development.md has the details.

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
# Without cached bytecode, every start of vLLM takes a minute longer.
unexport PYTHONDONTWRITEBYTECODE

# Each of scripts/tools/ provides something that the tests run.
TOOLS := $(sort $(wildcard scripts/tools/*.sh))
# Most tests wait more than they compute. ARGS="-n 0" runs them in one process.
PYTEST := .venv/bin/pytest --dist loadgroup --no-loadscope-reorder

.NOTPARALLEL:
.PHONY: help run test unit lint format venv vllm tools clean

help: ## list the targets
	@sed -n 's/^\([a-z]*\):.*## /make \1\t/p' Makefile | expand -t 14

run: ## start the replicas and the router on port 8000; ARGS go to `kvroute up`
	@scripts/setup.sh vllm-for-this-machine
	@exec .venv/bin/kvroute up $(ARGS)

test: venv ## run every check and test; ARGS go to pytest
	@scripts/setup.sh vllm & $(MAKE) -s tools; status=$$?; wait $$! && exit $$status
	@$(MAKE) --no-print-directory lint
	$(PYTEST) -n 3 $(ARGS)

unit: venv ## run the tests that start no process
	$(PYTEST) -n 2 -m "not integration and not vllm" $(ARGS)

lint: venv ## check style, types and import directions
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

format: venv ## fix what ruff can fix
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format

venv:
	@scripts/setup.sh project

vllm:
	@scripts/setup.sh vllm

tools:
	@set -e; for script in $(TOOLS); do bash $$script; done

clean: ## remove all that the other targets installed in this folder
	rm -rf .venv .tools .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis
