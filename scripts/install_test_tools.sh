#!/usr/bin/env bash
# Installs what the launch and page tests check against, into the active Python environment, which has torch already.
# Without these, those tests are skipped.
set -euo pipefail

if ! command -v chromium >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
fi

for framework in hugging_face megatron torchtitan; do
    "$(dirname "$0")/test_tools/$framework.sh"
done
