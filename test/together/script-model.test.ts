import assert from 'node:assert/strict';
import fc from 'fast-check';
import type { Redis } from 'ioredis';
import { COMMANDS } from '../../src/commands/table';
import {
  addition,
  COLLECTIONS,
  commandLine,
  type CommandLine,
  KEY_WORDS,
  lineOf,
  STRING_KEY,
} from '../commands/arguments';
import type { Deployment } from '../support/deployment';
import { SEED } from '../support/properties';
import { suite } from '../support/suite';
import { fillHash } from '../support/data';
import { LAYOUTS, SHARDED, Twins } from './twins';

/** Runs a command, and writes out the Lua value that it gives. Lists of which Redis leaves the order open are sorted. */
const describing = (protocol: number) => `
local function describe(value, isUnordered)
  if type(value) ~= 'table' then return type(value) .. ' ' .. (type(value) == 'number' and string.format('%.17g', value + 0) or tostring(value)) end
  local entries = {}
  for name, item in pairs(value) do
    local label = isUnordered and type(name) == 'number' and '' or tostring(name)
    if name ~= 'ignore_error_stats_update' then entries[#entries + 1] = label .. '=' .. describe(item) end
  end
  table.sort(entries)
  return '{' .. table.concat(entries, ', ') .. '}'
end
redis.setresp(${protocol})
return describe(redis.pcall(unpack(ARGV, 2)), ARGV[1] == '1')`;

const UNORDERED = /^(HGETALL|HKEYS|HVALS|SMEMBERS|SINTER|SUNION|SDIFF)$/;
/** Their replies are random, or depend on the clock or on a cursor. Only the form of those is compared. */
const UNPREDICTABLE = /RAND|^SPOP$|TTL$|TIME$|SCAN$/;

function formOf(name: string, described: string) {
  if (described.includes('err=')) return described;
  if (name.endsWith('SCAN')) return described.replace(/2=.*/s, '').replace(/\d+, $/, '');
  if (name.includes('RAND') || name === 'SPOP')
    return described.match(/[{}]|double|set=|string|boolean|nil/g)!.join();
  return described.replace(/number [1-9]\d*/g, 'a time');
}

async function compareScripts(deployment: Deployment, layout: (typeof LAYOUTS)[number][1], seed: number) {
  const twins = new Twins(deployment);
  const met = new Set<string>();
  const run = (client: Redis, start: string, line: CommandLine, protocol: number) => {
    const words = line.map((word) => (KEY_WORDS.includes(word) ? start + word : word));
    const keys = [...new Set(words.filter((word) => word.startsWith(start)))];
    const running = client.eval(
      describing(protocol),
      keys.length,
      ...keys,
      Number(UNORDERED.test(line[0])),
      ...words,
    );
    // The sign of a zero depends on how a sorted set is encoded.
    return running.then((reply) =>
      String(reply)
        .replaceAll(start, '')
        .replace(/ -0\b(?!\.)/g, ' 0'),
    );
  };
  const check = async (given: CommandLine, protocol: number) => {
    // A pop would take other members from each twin. With a count of 0 or of all, it takes the same.
    const line: CommandLine =
      given[0] === 'SPOP' && /^[1-9]/.test(given[2] ?? '1') ? ['SPOP', given[1]!, '99'] : given;
    // Relative times are compared only with those that are far from them.
    if (/^P?EXPIRE$/.test(line[0]) && /GT|LT/i.test(line.join())) return;
    if (await twins.raw.exists(...line.map((word) => SHARDED + word))) met.add(line[0]);
    const tidy = (reply: string) => (UNPREDICTABLE.test(line[0]) ? formOf(line[0], reply) : reply);
    await twins
      .agree((client, start) => run(client, start, line, protocol), tidy)
      .catch((error) => {
        assert.fail(
          `${line.join(' ')} in RESP${protocol}: ${error.actual ?? error.stack}, not ${error.expected}`,
        );
      });
  };

  const everyCommand = fc
    .tuple(...[...COMMANDS.keys()].map(lineOf))
    .chain((lines) => fc.shuffledSubarray(lines, { minLength: lines.length }));
  const rounds = fc.sample(
    fc.tuple(
      everyCommand,
      fc.array(commandLine, { minLength: 60, maxLength: 60 }),
      fc.array(addition, { minLength: 120, maxLength: 120 }),
    ),
    { seed, numRuns: 2 },
  );
  for (const [round, [each, others, additions]] of rounds.entries()) {
    await twins.agree((client, start) => client.del(KEY_WORDS.map((word) => start + word)));
    await twins.agree((client, start) => client.set(start + STRING_KEY, 'x'));
    for (const name of COLLECTIONS) {
      const fill = {
        h: (raw: Redis, key: string) => fillHash(raw, key, 40),
        s: (raw: Redis, key: string) => raw.sadd(key, [...'abcdefghijklmnop']),
      }[name[0]!];
      const fillSorted = (raw: Redis, key: string) =>
        raw.zadd(
          key,
          ...[...'pqrstuvwxyz'].flatMap((member, at) => [
            name === 'lex' ? 0 : 3479099956230698 + 1e9 * at,
            member,
          ]),
        );
      await twins.make(name, layout, fill ?? fillSorted);
    }
    for (const [at, line] of [...each, ...others].entries()) {
      if (at < additions.length) await check(additions[at]!, 2);
      await check(line, 2 + ((round + [...COMMANDS.keys()].indexOf(line[0])) % 2));
    }
  }
  assert.ok(met.size > 0.9 * COMMANDS.size, `Only ${met.size} commands met a key`);
}

suite('the command table in a script', (test) => {
  for (const [at, [when, layout]] of LAYOUTS.entries()) {
    const name = `each command gives the Lua value that Redis gives, ${when}`;
    test.standalone(name, (deployment) => compareScripts(deployment, layout, SEED + at));
    test.extended.newer(at === 1 ? 'Valkey 9' : 'Redis 8', name, (deployment) =>
      compareScripts(deployment, layout, SEED + 10 + at),
    );
  }
});
