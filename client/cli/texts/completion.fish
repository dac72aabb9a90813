# Add to ~/.config/fish/config.fish: ballast completion fish | source
function __ballast_choices
    set -l current (commandline -ct)
    ballast __complete (commandline -opc)[2..] "$current" 2>/dev/null
end
complete -c ballast -a '(__ballast_choices)'
