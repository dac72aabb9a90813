# Add to ~/.zshrc, after compinit: source <(ballast completion zsh)
_ballast() {
  local -a choices
  choices=(${(f)"$(ballast __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if ((${#choices})); then compadd -a choices; else _files; fi
}
compdef _ballast ballast
