# Draws compare.cc's rows as SVG on standard output: gnuplot -c plot.gp RESULTS.tsv

set terminal svg size 920,400 dynamic font "Helvetica,Arial,sans-serif,13" background "white"
set datafile separator tab
set border 3 linecolor "#59626c"
set tics nomirror out scale 0.5
set grid linetype 1 linecolor "#e1e5e9"
set key below Left reverse samplen 2
set logscale y
set format y "%g"
set ylabel "Median latency, ms"
set xrange [0:*]
set linetype 1 linecolor "#0072b2" linewidth 2 pointtype 7 pointsize 0.6
set linetype 2 linecolor "#d55e00" linewidth 2 pointtype 5 pointsize 0.6

rows(work, server) = sprintf("< grep '^%s\t%s\t' '%s'", work, server, ARG1)
curves = 'rows(work, "tensorops") using ($4*scale):($7/1e3) with linespoints lt 1 title "tensorops", \
  "" using ($4*scale):($7/1e3):3 with labels offset -1.2,0.6 textcolor lt 1 notitle, \
  rows(work, peer) using ($4*scale):($7/1e3) with linespoints lt 2 title peer_title, \
  "" using ($4*scale):($7/1e3):3 with labels offset 1.2,-0.5 textcolor lt 2 notitle'

set multiplot layout 1,2 title "Latency against throughput on loopback; each point gives its number of callers"

set title "{/:Bold Bucketize, 64 floats}"
set xlabel "Thousands of calls a second"
work = "bucketize"; peer = "echo"; peer_title = "bare gRPC echo"; scale = 1e-3
plot @curves

set title "{/:Bold Lookup, 1,024 of 1M rows of 64 floats}"
set xlabel "Millions of keys a second"
work = "lookup"; peer = "redis"; peer_title = "Redis MGET"; scale = 1024e-6
plot @curves

unset multiplot
