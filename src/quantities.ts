export function formatCount(count: number): string {
  return Math.round(count).toLocaleString('en-US');
}

export function plural(count: number, noun: string, nouns = `${noun}s`): string {
  return `${formatCount(count)} ${count === 1 ? noun : nouns}`;
}

const BYTE_UNITS = ['B', 'kB', 'MB', 'GB', 'TB'];

/** Writes a size in decimal units, as in the limits that users set. */
export function formatBytes(bytes: number): string {
  const magnitude = Math.log10(Math.max(Math.abs(bytes), 1));
  const power = Math.min(Math.floor(magnitude / 3), BYTE_UNITS.length - 1);
  const scaled = bytes / 1000 ** power;
  const decimals = power > 0 && Math.abs(scaled) < 100 ? 1 : 0;
  return `${scaled.toFixed(decimals)} ${BYTE_UNITS[power]}`;
}

export function formatDuration(ms: number): string {
  if (ms < 1) return `${(ms * 1000).toFixed(0)} µs`;
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(ms < 10_000 ? 1 : 0)} s`;
  if (ms < 7_200_000) return `${(ms / 60_000).toFixed(0)} min`;
  return `${(ms / 3_600_000).toFixed(1)} h`;
}

export function sum(numbers: Iterable<number>): number {
  let total = 0;
  for (const number of numbers) total += number;
  return total;
}
