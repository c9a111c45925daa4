import { median } from '../src/bench/load';

/** A row of the usual table, whose columns are Work, Result and Target. */
export interface Row {
  work: string;
  result: string;
  target?: string;
  isMet?: boolean;
}

/** One call of the work that is measured. `index` counts the calls of a round. */
export type Call = (index: number) => unknown;

export type Contenders<Name extends string> = Record<Name, () => Promise<number>>;

export class Rounds<Name extends string> {
  constructor(private readonly rounds: Record<Name, number>[]) {}

  median(name: Name): number {
    return median(this.rounds.map((round) => round[name]));
  }

  /** The median of each round's own ratio, so that a slow spell of the machine cancels out. */
  ratio(name: Name, against: Name): number {
    return median(this.rounds.map((round) => round[name] / round[against]));
  }
}

/** Runs the contenders one after another, `count` times. Each round starts with a different one. */
export async function interleave<Name extends string>(
  count: number,
  contenders: Contenders<Name>,
  warmUps = 1,
): Promise<Rounds<Name>> {
  const names = Object.keys(contenders) as Name[];
  const rounds: Record<Name, number>[] = [];
  for (let round = 0; round < warmUps + count; round++) {
    const results = {} as Record<Name, number>;
    for (let place = 0; place < names.length; place++) {
      const name = names[(round + place) % names.length]!;
      results[name] = await contenders[name]();
    }
    rounds.push(results);
  }
  return new Rounds(rounds.slice(warmUps));
}

/** Calls a second. It reads the clock rarely, so that it can measure calls that cost less than that. */
export async function throughput(call: Call, inFlight: number, durationMs = 250): Promise<number> {
  const startedAt = performance.now();
  let calls = 0;
  let isOver = false;
  const keepCalling = async (): Promise<void> => {
    while (!isOver) {
      const index = calls;
      calls++;
      await call(index);
      if (calls % 64 === 0) isOver ||= performance.now() - startedAt > durationMs;
    }
  };
  await Promise.all(Array.from({ length: inFlight }, keepCalling));
  return (calls * 1000) / (performance.now() - startedAt);
}

/** Two ways to do the same work. `target` is the least ratio of our throughput to theirs, if there is one. */
export interface Comparison {
  readonly work: string;
  readonly target?: number;
  readonly inFlight: number;
  readonly ours: Call;
  readonly theirs: Call;
}

/** How many rounds a comparison has, and how long each contender runs in each. */
export interface Pace {
  readonly rounds: number;
  readonly roundMs: number;
}

const USUAL_PACE: Pace = { rounds: 9, roundMs: 250 };

export async function versus(
  { work, target, inFlight, ours, theirs }: Comparison,
  pace = USUAL_PACE,
): Promise<Row> {
  const rounds = await interleave(pace.rounds, {
    ours: () => throughput(ours, inFlight, pace.roundMs),
    theirs: () => throughput(theirs, inFlight, pace.roundMs),
  });
  const ratio = rounds.ratio('ours', 'theirs');
  if (target === undefined) return { work, result: `${ratio.toFixed(2)}x` };
  return atLeast(work, ratio, target, thousands(rounds.median('ours')));
}

export function atLeast(work: string, ratio: number, target: number, detail = ''): Row {
  return {
    work,
    result: `${ratio.toFixed(2)}x${detail && ` (${detail})`}`,
    target: `${target}x or more`,
    isMet: ratio >= target,
  };
}

export function atMost(work: string, value: number, target: number, unit: string, detail = ''): Row {
  const result = `${value.toFixed(value < 100 ? 2 : 0)}${unit}${detail && ` (${detail})`}`;
  return { work, result, target: `${target}${unit} or less`, isMet: value <= target };
}

export function thousands(perSecond: number): string {
  const decimals = perSecond < 10_000 ? 1 : 0;
  return `${(perSecond / 1000).toFixed(decimals)}k/s`;
}

/** What follows a target that was missed. */
export const MISSED = ': **missed**';
