export type Labels = Record<string, string>;

export interface Sample {
  readonly labels: Labels;
  /** Null leaves the sample out. */
  readonly value: number | null;
}

function formatLabels(labels: Labels): string {
  const pairs = Object.entries(labels).map(
    ([label, value]) => `${label}="${value.replace(/[\\"]/g, '\\$&')}"`,
  );
  return pairs.length > 0 ? `{${pairs.join(',')}}` : '';
}

/** The lines of one metric, or none if it has no samples. */
export function gauge(name: string, help: string, samples: Sample[]): string[] {
  const metric = `keyshard_${name}`;
  const lines = samples
    .filter(({ value }) => value !== null)
    .map(({ labels, value }) => `${metric}${formatLabels(labels)} ${value}`);
  if (lines.length === 0) return [];
  return [`# HELP ${metric} ${help}`, `# TYPE ${metric} gauge`, ...lines];
}

/** A gauge with one value and no labels. */
export function singleGauge(name: string, help: string, value: number): string[] {
  return gauge(name, help, [{ labels: {}, value }]);
}

export function unixSeconds(isoTime: string): number {
  return Math.floor(Date.parse(isoTime) / 1000);
}

export function prometheusText(gauges: string[][]): string {
  return `${gauges.flat().join('\n')}\n`;
}
