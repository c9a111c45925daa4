import { type Attributes, type Counter, type MeterProvider, metrics } from '@opentelemetry/api';

// What `withSharding` and the wrappers report through OpenTelemetry. Each is rare, so no ordinary call pays for it.

const DESCRIPTIONS = {
  refusals: 'Calls that keyshard refused, where Redis would have run them on a plain key',
  reloads: "Loads of a key's layout that a call had to wait for",
  retries: 'Attempts that applied nothing, and were made again',
};

type Name = keyof typeof DESCRIPTIONS;

/** The counters of each provider. An OpenTelemetry SDK may start at any time, and then replaces the provider. */
const countersOf = new WeakMap<MeterProvider, Partial<Record<Name, Counter>>>();

function count(name: Name, attributes?: Attributes): void {
  const provider = metrics.getMeterProvider();
  const counters = countersOf.get(provider) ?? {};
  countersOf.set(provider, counters);
  counters[name] ??= provider
    .getMeter('keyshard')
    .createCounter(`keyshard.${name}`, { description: DESCRIPTIONS[name] });
  counters[name].add(1, attributes);
}

export function countRefusal(command: string, code: string): void {
  count('refusals', { command, code });
}

export function countReload(): void {
  count('reloads');
}

/** The `reason` is that the key's layout had changed, that the server was full, or that a cluster slot was migrating. */
export function countRetry(reason: 'layout' | 'memory' | 'slot'): void {
  count('retries', { reason });
}
