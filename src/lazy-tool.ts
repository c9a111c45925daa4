import type * as tools from './tools';

type Tools = typeof tools;

/**
 * A stand-in for a function or a class in tools.ts, which loads that code on first use. An application that uses only
 * the wrappers then never loads the tools. A getter would not be lazy, because `import` reads every export of a
 * CommonJS module.
 */
export function lazyTool<Name extends keyof Tools>(name: Name): Tools[Name] {
  const load = (): (() => unknown) => {
    // eslint-disable-next-line @typescript-eslint/no-require-imports
    const loaded = require('./tools') as Tools;
    return loaded[name] as () => unknown;
  };
  const standIn: unknown = new Proxy(function () {}, {
    apply: (_, self, args): unknown => Reflect.apply(load(), self, args),
    construct(_, args, newTarget): object {
      // `newTarget` is a subclass if the user has extended the stand-in.
      const classToMake = newTarget === standIn ? load() : newTarget;
      return Reflect.construct(load(), args, classToMake) as object;
    },
    get: (_, property): unknown => Reflect.get(load(), property),
  });
  return standIn as Tools[Name];
}
