// Parsers of flags' values, and the flags that several commands share.

import { type Command, InvalidArgumentError, Option } from 'commander';
import { MAX_SHARDS } from '../layout/routing';
import { DEFAULT_FOLDER } from '../migrations/files';
import { DEFAULT_LEDGER } from '../migrations/ledger';
import { formatCount } from '../quantities';

type Units = Partial<Record<string, number>>;

const MS_IN: Units = { ms: 1, '': 1000, s: 1000, m: 60_000, min: 60_000, h: 3_600_000, d: 86_400_000 };
const BYTES_IN: Units = { '': 1, b: 1, kb: 1e3, mb: 1e6, gb: 1e9, kib: 2 ** 10, mib: 2 ** 20, gib: 2 ** 30 };
const LONGEST_TIMER_MS = 2 ** 31 - 1;

/**
 * Reads a number with a unit, such as `1.5 h`, and rounds the result. NaN if the text has another form, or the unit is
 * unknown.
 */
function parseQuantity(text: string, units: Units): number {
  const [, amount, unit] = /^(\d+(?:\.\d+)?) ?([a-z]*)$/.exec(text) ?? [];
  return Math.round(Number(amount) * Number(units[unit!]));
}

export function parseCount(text: string): number {
  if (/^\d{1,15}$/.test(text) && Number(text) > 0) return Number(text);
  throw new InvalidArgumentError('It must be a whole number above 0.');
}

export function parseShards(text: string): number {
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= MAX_SHARDS) return Number(text);
  throw new InvalidArgumentError(`A shard count is a whole number from 1 to ${formatCount(MAX_SHARDS)}.`);
}

/** Reads a duration such as `10m`, and returns milliseconds. A bare number means seconds. */
export function parseDuration(text: string): number {
  const ms = parseQuantity(text, MS_IN);
  if (ms <= LONGEST_TIMER_MS) return ms;
  throw new InvalidArgumentError('It must be a duration of up to 24 days, such as 30s, 10m, 6h or 1d.');
}

export function parseBytes(text: string): number {
  const bytes = parseQuantity(text.toLowerCase(), BYTES_IN);
  if (Number.isSafeInteger(bytes)) return bytes;
  throw new InvalidArgumentError('It must be a size, such as 500kB or 10MB.');
}

/** Collects the values of a flag that may be given several times. */
export function repeated(value: string, earlier: string[] = []): string[] {
  return [...earlier, value];
}

export function addRehearsalFlags(command: Command): void {
  command
    .option(
      '--rehearse <duration>',
      'watch this long for callers that would break (default: 3s)',
      parseDuration,
    )
    .option('--allow-direct-calls', 'do not rehearse, and go on even if old code calls a key directly');
}

export interface PlacementFlags {
  together?: boolean;
  spread?: boolean;
}

export function addPlacementFlags(command: Command): void {
  const together = new Option(
    '--together',
    'keep the shards in one slot, for transactions (default on one server)',
  );
  command
    .addOption(together.conflicts('spread'))
    .option('--spread', 'spread the shards over all slots (default on a cluster)');
}

/** The library's option `together` for the flags --together and --spread. Undefined if neither was given. */
export function togetherIn({ together, spread }: PlacementFlags): boolean | undefined {
  return spread ? false : together;
}

export function addFolderFlag(command: Command): void {
  command.option('--dir <folder>', 'where the migration files are', DEFAULT_FOLDER);
}

export function addLedgerFlag(command: Command): void {
  command.option('--ledger <key>', 'the key of the ledger', DEFAULT_LEDGER);
}
