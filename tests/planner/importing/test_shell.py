"""The shell reader against bash itself, which starts a stand-in that prints its arguments."""
# ruff: noqa: E501 (a sample reads best on one line)

import os
import subprocess

import pytest

from meshplan.models.base.errors import InputError
from meshplan.planner.importing.shell.interpreter import Interpreter
from meshplan.planner.importing.shell.variables import Variables
from meshplan.planner.importing.sources import Files, Source, possible_flags, spelt

FORMS = {
    "arrays": 'A=(--a 1 # it\'s one\n "--b 2"\n)\nA+=("x y" \'$z\'); B=("${A[@]}")\ntrain ${A[@]} "${B[@]}" "${A[*]}" ${#A[@]} ${A[1]} ${A[-1]} "${A[@]:1:2}"',
    "empty arrays": 'E=(); train "${E[@]}" "" a "$E" ${E[@]+"${E[@]}"}',
    "keyed arrays": 'declare -A L=([7b]=32 [70b]=80); L[1b]=16; S=70b; train ${L[$S]} ${L["1b"]}',
    "strings": 'A=" \\\n --a 1 \\\n"\nB="$A\n ${A} \\\n ${A}\\\n--c"\nB+=" --d"; train $B \\\n  --e=\\\n2 a\\ b "\\$A \\q"',
    "arithmetic": "a=7; b=$((a*2+1)); ((b+=2)); let c=b/2; ((c++)); train $b $c $(( (a>1) ? 2**3 : 0 )) $[a%4] $((-7/2)) $((1<<4)) $((a>1&&!0))",
    "tools": "n=4; train `expr $n \\* 3 / 2` $(echo \"$n*8/3\" | bc) $(seq -s, 0 $((n-1))) $(echo 0,1,2 | tr ',' '\\n' | wc -l) $(echo 0,1 | awk -F, '{print NF}') $(basename /a/b) $(printf '%s-%d' a 2)",
    "defaults": 'E=; : ${A:=3}; train ${U:-2} ${U:-"a b"} ${U:-${V:-$((2*3))}} x${E-1} ${E:-1} $A ${A:+--a $A} ${U:+no} ${1:-one}',
    "editing": "p=/a/Llama.tar.gz; n=p; train ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p/a/b} ${p//a/b} ${p,,} ${p^^} ${p:3:5} ${#p} ${!n}",
    "branches": 'S=13b; if [ $S = 7b ]; then L=32; elif [[ $S == 13* && -n $S ]]; then L=40; else L=0; fi\n[ $L -gt 32 -a ! -z "$S" ] && M=big || M=small\nif ! (( L % 3 )); then N=1; else N=2; fi; test $L -eq 1 || O=3; [[ $S =~ ^(7b|13b)$ ]] && P=4; train $L $M $N $O $P',
    "unset switches": 'if [ -z "$X" ]; then X=2; fi; if [ "$FP8" = true ]; then A=--fp8; else A=--bf16; fi; train $X $A',
    "case": 'S=b; case $S in a|b) x=1;; *) x=2;; esac; case "q$S" in "qa") y=1;; q*) y=2;; esac; train $x $y',
    "functions": 'x=out; f() { local x=$1; shift; y="$x $#"; [ $x = a ] && return; y=never; }; g() { echo $(($1*2)); }\nf a b c; h() { train "$@" $x $y $(g 4); }; h "p q" r',
    "loops": 'for i in a {1..3}; do A="$A $i"; done; A=; for i in 1 2 3; do [ $i = 2 ] && continue; A+=$i; done; for ((i=0;i<2;i++)); do A+=x; done\nset -- --tp 4; while [ $# -gt 0 ]; do case $1 in --tp) T=$2; shift 2;; esac; done; train $A $T',
    "eval": 'L="E|t"; C="train --layout \'$L\'\n --x"; eval $C',
    "inner shells": 'export A=1; B=2; C=3 bash -c "train \\$A \\${B:-none} \\$C $B \\"\\$1\\"" name "a b"',
    "here-documents": 'N=2; cat > inner.sh <<EOF\nM=\\$1\ntrain $N \\$M \\\\\n  --a\nEOF\nbash inner.sh 5',
    "quoted here-documents": "read -r -d '' A <<'EOF'\n--a $1\n--b\nEOF\nB=$(cat <<EOF\n--c $((1+1))\nEOF\n)\ntrain $A $B",
    "sourcing": "echo 'A=$1; B=2' > set.sh; echo B=3 >> set.sh; . ./set.sh 1; (A=9); train $A $B",
    "lists": 'IFS=, read -ra G <<< "0,1,2"; mapfile -t M <<<"$(printf \'%s\\n\' a b)"; train ${#G[@]} "${M[@]}"',
    "comments": "train a `# one` \\\n  b \\\n  # c \\\n",
    "redirections": "A=1 env B=2 train a 2>/dev/null b | cat",
}  # fmt: skip


def started(script):
    shell = Interpreter(Source("run.sh", script), Files(), Variables())
    shell.read()
    return [each.command.words for each in shell.started]


@pytest.mark.parametrize("form", FORMS)
def test_a_command_has_the_words_that_bash_gives_it(form, tmp_path):
    script = FORMS[form].replace("train ", "./train.py ")
    (program := tmp_path / "train.py").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    program.chmod(0o755)
    (calculator := tmp_path / "bc").write_text("#!/bin/sh\nread formula; echo $(($formula))\n")  # few hosts have it
    calculator.chmod(0o755)
    environment = {"PATH": f"{os.environ['PATH']}:{tmp_path}"}
    ran = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.stdout, ran.stderr
    assert started(script) == [("./train.py", *ran.stdout.split("\0")[:-1])]


def test_nothing_is_executed_or_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = started("touch a; echo $(touch b) > c; python -c 'open(\"d\", \"w\")'; eval 'touch e'; train $(hostname)")
    assert [spelt(word) for word in words[-1]] == ["train", "$(hostname)"]
    assert not list(tmp_path.iterdir())


def test_branches_that_cannot_be_decided_keep_what_they_share():
    script = 'case $1 in a) F="--s 1 --bf16 --z"; N=1;; b) F="--s 1 --fp16 --z"; N=1;; *) exit 1;; esac; train $F $N'
    [(_, *words)] = started(script)
    assert list(map(spelt, words)) == ["--s", "1", "$1", "--z", "1"]
    assert possible_flags(words[2]) == ["--bf16", "--fp16"]


@pytest.mark.parametrize(
    "script",
    [
        "f() { f; }; f",
        "A=aaaaaaaa; while true; do A=$A$A; done",
        "for a in {1..200}; do for b in {1..200}; do for c in {1..200}; do :; done; done; done",
        "echo " + "$(" * 2000 + ")" * 2000,
        "a|" * 2000,
    ],
    ids=["recursion", "growth", "loops", "nesting", "pipes"],
)
def test_a_script_without_end_is_refused(script):
    with pytest.raises(InputError, match="past the limit"):
        started(script)
