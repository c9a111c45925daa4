import type * as tools from './tools';

type Tools = typeof tools;

/**
 * Stands for a function or a class whose code is loaded when it is first used, so that an application pays
 * only for the wrappers. A getter would not do: `import` reads every export of a CommonJS module.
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
      // The target is another class when the user has extended this one.
      const classToMake = newTarget === standIn ? load() : newTarget;
      return Reflect.construct(load(), args, classToMake) as object;
    },
    get: (_, property): unknown => Reflect.get(load(), property),
  });
  return standIn as Tools[Name];
}
