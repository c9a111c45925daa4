import { invalidArgument, onlyKnownOptions, wholeNumber } from '../../arguments';
import { KeyshardError } from '../../errors';
import { wrongType } from '../../layout/kinds';
import { BatchSizer } from '../../pacing/batch-sizer';
import { formatDuration, plural } from '../../quantities';
import { BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, NO_BYTES, toName } from '../../redis/bytes';
import { serverTime } from '../../redis/nodes';
import { quoted } from '../../redis/quoting';
import { defineScript, TYPE_OF } from '../../redis/script';
import { slotOf } from '../../redis/slots';
import {
  addListed,
  type Effects,
  type EffectsWith,
  MIGRATION,
  type Migration,
  type MigrationContext,
  noEffects,
  skip,
} from '../migration';
import { checkSelection, selected, type Selection, SELECTION_OPTIONS } from '../selection';

export type TrimStreamOptions = Selection &
  (
    | { /** Keep this many of the newest entries. */ maxLength: number; maxAgeMs?: never }
    | { /** Keep the entries whose ids are younger than this. */ maxAgeMs: number; maxLength?: never }
  );

/**
 * Finds the oldest entries that may go. A group still needs those from its first pending entry on, and all that it has
 * not been given. Defines count, last and holder: the group that ended the search.
 * KEYS: the stream.  ARGV: the length to keep, the oldest id to keep or '', the most to find, the id to start after or ''.
 */
const DUE = `${TYPE_OF}
local stream = KEYS[1]
if typeOf(stream) ~= 'stream' then return { 0, '', false, typeOf(stream) } end
local function padded(id)
  local time, number = string.match(id, '(%d+)-(%d+)')
  return string.rep('0', 20 - #time) .. time .. string.rep('0', 20 - #number) .. number
end
local needed, neededBy = '~', false
for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
  local group = {}
  for i = 1, #flat, 2 do group[flat[i]] = flat[i + 1] end
  local first = padded(group['last-delivered-id']) .. '1'
  local pending = group.pending > 0 and padded(redis.call('XPENDING', stream, group.name)[2])
  if pending and pending < first then first = pending end
  if needed == '~' or first < needed then needed, neededBy = first, group.name end
end
local most = math.min(tonumber(ARGV[3]), redis.call('XLEN', stream) - ARGV[1])
local count, last, holder = 0, '', false
local entries = most > 0 and redis.call('XRANGE', stream, ARGV[4] == '' and '-' or '(' .. ARGV[4], '+', 'COUNT', most) or {}
for _, entry in ipairs(entries) do
  if ARGV[2] ~= '' and padded(entry[1]) >= padded(ARGV[2]) then break end
  if neededBy and padded(entry[1]) >= needed then holder = neededBy break end
  count, last = count + 1, entry[1]
end`;

const REPLY = `return { count, last, holder, 'stream' }`;
const findDue = defineScript('reads', DUE, REPLY);
const trimDue = defineScript(
  'frees',
  DUE,
  `if count > 0 then redis.call('XTRIM', stream, 'MAXLEN', redis.call('XLEN', stream) - count) end`,
  REPLY,
);

type Due = [count: number, last: Bytes, holder: Bytes | null, type: string];

class TrimStream implements Migration {
  readonly [MIGRATION] = true;
  readonly kind = 'trimStream';
  readonly summary: string;
  readonly isFinalAfterCleanup = true;
  readonly needsMemory = false;
  readonly keepsNoCopy = true;

  constructor(readonly options: TrimStreamOptions) {
    onlyKnownOptions(this.kind, options, [...SELECTION_OPTIONS, 'maxLength', 'maxAgeMs']);
    const { maxLength, maxAgeMs } = options;
    if ((maxLength === undefined) === (maxAgeMs === undefined)) {
      throw invalidArgument('Fill in either maxLength or maxAgeMs.');
    }
    const kept =
      maxAgeMs === undefined
        ? plural(wholeNumber('maxLength', maxLength, 0), 'entry', 'entries')
        : formatDuration(wholeNumber('maxAgeMs', maxAgeMs, 0));
    this.summary = `${checkSelection(options)} to the last ${kept}, which cannot be undone`;
  }

  plan(context: MigrationContext): Promise<Effects> {
    return this.trimAll(context);
  }

  up(context: MigrationContext): Promise<Effects> {
    return this.trimAll(context);
  }

  async down({ journal }: MigrationContext): Promise<Effects> {
    if (await journal.isEmpty()) return noEffects();
    throw new KeyshardError('IRREVERSIBLE', 'It cannot be reverted: the entries that it trimmed are gone.');
  }

  cleanup(): Promise<Effects> {
    return Promise.resolve(noEffects());
  }

  private async trimAll(context: MigrationContext): Promise<Effects> {
    const effects: EffectsWith<'others'> = { ...noEffects(), others: [] };
    for await (const names of selected(context, this.options)) {
      for (const name of names) {
        const [count, , holder, type] = await this.trim(context, name);
        if (this.options.match === undefined && type !== 'stream' && type !== 'none') {
          throw wrongType(name, type, 'stream');
        }
        if (holder !== null) {
          skip(effects, {
            key: toName(name),
            reason: `its newer entries, which the group ${quoted(holder)} has not acknowledged; a later migration can trim them`,
          });
        }
        if (count === 0) continue;
        effects.changed++;
        context.onKeyChanged(name);
        addListed(effects.others, {
          key: toName(name),
          summary: `its oldest ${plural(count, 'entry', 'entries')} go, for good.`,
        });
      }
    }
    return effects;
  }

  /** A plan counts by the same steps. It ends with what was due at the start, however fast entries are added. */
  private async trim(
    { connection, pacer, checkpoint, journal, isPlan }: MigrationContext,
    name: Bytes,
  ): Promise<Due> {
    const { maxLength = 0, maxAgeMs } = this.options;
    const slot = slotOf(name);
    const oldest =
      maxAgeMs === undefined
        ? NO_BYTES
        : (`${Math.max(0, (await serverTime(connection, slot)) - maxAgeMs)}-0` as Bytes);
    const first = await connection.run<Due>(findDue, slot, [name], [maxLength, oldest, 1, '']);
    if (Number(first[0]) === 0) return [0, NO_BYTES, first[2], first[3]];
    if (!isPlan) await journal.note(name, 'trimmed');
    const [sizer, length] = [new BatchSizer(BATCH_ELEMENTS), Number(await connection.call('XLEN', name))];
    for (let [total, after] = [0, NO_BYTES]; ;) {
      const size = Math.min(pacer.sizeFrom(sizer), length - maxLength - total);
      await pacer.turn(size, checkpoint);
      const step = (): Promise<Due> =>
        connection.run(
          isPlan ? findDue : trimDue,
          slot,
          [name],
          [maxLength, oldest, size, isPlan ? after : ''],
        );
      const [count, last, holder, type] = await pacer.timed(sizer, step, () => size, checkpoint);
      [total, after] = [total + Number(count), last];
      if (Number(count) < size || size <= 0) return [total, last, holder, type];
    }
  }
}

/** Drops a stream's oldest entries in paced batches, but none that a consumer group has yet to acknowledge. */
export function trimStream(options: TrimStreamOptions): Migration {
  return new TrimStream(options);
}
