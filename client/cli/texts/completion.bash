# Add to ~/.bashrc: source <(ballast completion bash)
_ballast() {
  mapfile -t COMPREPLY < <(ballast __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _ballast ballast
