# Completion for rdma-nbd-server and rdma-nbd-client, read from their --help.

_rdma_nbd() {
	local program=$1 word=$2 previous=$3 words

	if [ "$COMP_CWORD" -eq 1 ]; then
		words=$("$program" --help | sed -n 's/^ \{2,6\}\([-a-z]\+\)  .*/\1/p')
	elif [[ $word == -* ]]; then
		words=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null |
			sed -n 's/^ \{6\}\(--[-a-z]*\).*/\1/p')
	elif [[ $previous =~ ^--[-a-z]+$ ]]; then
		words=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null |
			sed -n "s/^ \{6\}$previous=\([-a-z]*|[-a-z|]*\).*/\1/p" | tr '|' ' ')
	fi
	mapfile -t COMPREPLY < <(compgen -W "${words:-}" -- "$word")
}

complete -o default -F _rdma_nbd rdma-nbd-server rdma-nbd-client
